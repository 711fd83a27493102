// The description of a failure before it becomes a finding. Each evaluator refines it from the values in the logs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "diagnosis/log/job.hpp"

namespace gpucheck {

struct FailureAnalysis {
  Cause cause = Cause::unknown;
  std::string summary;
  std::string fix;
  RankSet faulty_ranks;
  std::vector<const LogEvent*> quoted_events;
  std::vector<std::string> notes;
  std::vector<CandidateCause> candidates;  // Most likely first. Empty if the cause is certain.
  bool is_inferred = false;
  Severity severity = Severity::fail;
  bool has_job_continued = false;
};

/// Refines `analysis` of a collective timeout: finds the rank that was in a different collective, or in none.
void evaluate_collective_timeouts(const LoggedJob& job, FailureAnalysis& analysis);

/// Detects processes that each run as rank 0 of 1. Such a job may log no error.
[[nodiscard]] std::optional<FailureAnalysis> evaluate_singletons(const LoggedJob& job, bool has_failed);

/// Returns a warning if a log's loss is NaN or infinite from some step to its end.
[[nodiscard]] std::optional<FailureAnalysis> evaluate_loss(const LoggedJob& job);

/// Detects an NCCL bootstrap address that is identical on two hosts. Such a job may hang without an error.
[[nodiscard]] std::optional<FailureAnalysis> evaluate_bootstrap_addresses(const LoggedJob& job);

/// Detects ranks that are missing from the rendezvous, or join it twice. Requires a job without training progress.
[[nodiscard]] std::optional<FailureAnalysis> evaluate_rendezvous(const LoggedJob& job, bool has_failed);

/// Refines `analysis` to one of: an oversized batch or tensor, fragmentation, another process, or ranks that share a
/// GPU.
void evaluate_out_of_memory(const LoggedJob& job, const LogEvent& root, FailureAnalysis& analysis);

/// Returns the cause that the keywords in the message of `event` suggest.
[[nodiscard]] std::optional<Cause> infer_cause_from_message(const LogEvent& event);

/// Infers the cause from `root`, or else from the errors near it. Returns whether `analysis` changed.
bool infer_cause(const LoggedJob& job, const LogEvent& root, FailureAnalysis& analysis);

}  // namespace gpucheck
