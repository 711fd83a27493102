// A job as reconstructed from its logs: each signature match with its process and that process's outcome.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/rank_set.hpp"
#include "diagnosis/log/origin.hpp"
#include "diagnosis/log/scan.hpp"

namespace gpucheck {

struct LogEvent {
  const ScannedLog* log;
  const SignatureMatch* match;
  LineOrigin origin;        // Its rank and host are completed from other lines.
  bool is_warning = false;  // Logged as a warning or a note, or states that the program continues.
  bool has_error_keyword = false;
  bool in_traceback = false;
  bool is_recovered = false;       // The job continued after this event.
  bool is_after_training = false;  // A communication error after training ended. It also counts as recovered.
  bool is_suppressed = false;      // Another event explains this one.

  [[nodiscard]] const Signature& get_signature() const { return *match->signature; }
  [[nodiscard]] SignatureKind get_kind() const { return get_signature().kind; }
  [[nodiscard]] bool has_signature_name(std::string_view name) const { return get_signature().name == name; }
};

/// Contains pointers into the scanned logs, which must outlive it.
struct LoggedJob {
  std::vector<LogEvent> events;  // In log order.
  RankSet ranks;                 // All ranks that the logs show to exist.
  std::map<int, std::string> hosts;

  [[nodiscard]] std::vector<const LogEvent*> find_events(std::string_view signature_name) const;
};

[[nodiscard]] LoggedJob build_logged_job(std::span<const ScannedLog> logs);

/// Fewer progress marks after an error can come from ranks that have not detected it yet.
inline constexpr int min_recovery_steps = 3;

/// Returns the progress marks that follow `event` in its log.
[[nodiscard]] std::span<const ProgressMark> get_later_progress(const LogEvent& event);

/// Counts the progress marks between two events of one log.
[[nodiscard]] std::int64_t count_progress_between(const LogEvent& earlier, const LogEvent& later);

/// Returns the last training step that the log shows before `event`.
[[nodiscard]] std::optional<std::int64_t> find_preceding_step(const LogEvent& event);

/// Returns whether the line only mentions an error: in a prompt, a setting, a test name or advice.
[[nodiscard]] bool is_error_mention(const SignatureMatch& signature_match);

/// Sets `is_warning` and `has_error_keyword` of `event`.
void classify_log_level(LogEvent& event);

/// Sets the rank and host of each event, and `ranks` and `hosts` of `job`.
void resolve_ranks(std::span<const ScannedLog> logs, LoggedJob& job);

}  // namespace gpucheck
