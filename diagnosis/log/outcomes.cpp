#include "diagnosis/log/outcomes.hpp"

#include <algorithm>
#include <ranges>

#include "base/text.hpp"

namespace gpucheck {
namespace {

/// Returns -1 if no event has `signature_name`.
std::int64_t find_last_offset(std::span<const LogEvent> events, std::string_view signature_name) {
  for (const LogEvent& event : events | std::views::reverse) {
    if (event.has_signature_name(signature_name)) return event.match->offset;
  }
  return -1;
}

/// A log that is still being written can end with a retry message. More than `max_retries` of them is a failure.
bool ends_with_retry(std::span<const LogEvent> events) {
  static const Regex retry{"(?i)^retry"};
  static const Regex failure{"(?i)fail|error"};
  constexpr std::int64_t max_tail_bytes = 80;
  constexpr std::ptrdiff_t max_retries = 3;
  if (events.empty() || !events.back().has_signature_name("retrying")) return false;
  const SignatureMatch& last = *events.back().match;
  return events.back().log->size_bytes - last.offset < max_tail_bytes && retry.has_match(last.get_matched_text()) &&
         !failure.has_match(get_message_prefix(last)) &&
         std::ranges::count_if(events, [](const LogEvent& event) { return event.has_signature_name("retrying"); }) <=
             max_retries;
}

/// Returns how many progress marks must follow an error to show that the job recovered from it.
int count_required_recovery_steps(bool has_finished, bool has_retried, bool in_traceback) {
  if (!has_finished) return has_retried ? 1 : min_recovery_steps;
  // A batch script also prints "done" after a crash, so that alone does not show recovery from a traceback.
  return in_traceback && !has_retried ? 1 : 0;
}

void classify_by_later_progress(std::span<LogEvent> events) {
  constexpr std::int64_t max_traceback_bytes = 32 * 1024;
  const std::int64_t finish_offset = find_last_offset(events, "finished");
  const std::int64_t retry_offset = find_last_offset(events, "retrying");
  const std::int64_t cpu_selection_offset = find_last_offset(events, "cpu-selected");
  const bool is_retrying = ends_with_retry(events);
  const LogEvent* traceback = nullptr;
  for (LogEvent& event : events) {
    if (!can_be_error(event.get_signature())) continue;
    const std::int64_t offset = event.match->offset;
    const std::span<const ProgressMark> later_progress = get_later_progress(event);
    if (event.has_signature_name("traceback") && !event.is_warning) traceback = &event;
    event.in_traceback = traceback != nullptr && offset - traceback->match->offset < max_traceback_bytes &&
                         count_progress_between(*traceback, event) < min_recovery_steps;
    const bool has_finished = finish_offset > offset;
    const int required_step_count =
        count_required_recovery_steps(has_finished, retry_offset > offset, event.in_traceback);
    // A launcher's exit report is final, unless the job was restarted and completed.
    event.is_recovered = event.get_kind() == SignatureKind::launcher_exit
                             ? has_finished && std::ssize(later_progress) >= min_recovery_steps
                             : std::ssize(later_progress) >= required_step_count;
    // A server logs recovered errors at level ERROR. A traceback without that level is another process's exit.
    if (event.in_traceback && !later_progress.empty() && later_progress.front().is_serving &&
        traceback->match->has_line_start && !contains(traceback->match->get_preceding_text(), "ERROR"))
      event.is_recovered = false;
    if (is_retrying && event.get_kind() != SignatureKind::launcher_exit &&
        event.get_kind() != SignatureKind::hardware_fault)
      event.is_recovered = true;
    // A missing GPU is not a failure for a job that then selects the CPU.
    if (cpu_selection_offset > offset && !event.in_traceback &&
        (event.has_signature_name("driver-absent") || event.has_signature_name("no-gpu")))
      event.is_recovered = true;
  }
}

/// Progress after a launcher's exit report comes from a later command, so it shows no recovery from the errors that
/// precede the report.
void revoke_recovery_before_exit(std::span<LogEvent> events) {
  // After these, a training launcher does not restart its ranks.
  static const Regex final_report{"ChildFailedError|exits with return code|Primary job|Horovod detected"};
  const std::int64_t restart_offset =
      std::max(find_last_offset(events, "restarted"), find_last_offset(events, "retrying"));
  const std::int64_t finish_offset = find_last_offset(events, "finished");
  const LogEvent* next_exit = nullptr;
  for (LogEvent& event : events | std::views::reverse) {
    if (event.get_kind() == SignatureKind::launcher_exit &&
        (!event.is_recovered ||
         (restart_offset < event.match->offset && final_report.has_match(event.match->get_matched_text()))))
      next_exit = &event;
    if (next_exit == nullptr || !can_be_error(event.get_signature())) continue;
    const bool has_later_command = !get_later_progress(*next_exit).empty() || finish_offset > next_exit->match->offset;
    if (has_later_command && count_progress_between(event, *next_exit) < min_recovery_steps) event.is_recovered = false;
  }
}

/// Returns the message of `event` without digits, which differ between repetitions of one error.
std::string get_message_template(const LogEvent& event) {
  std::string message{get_message_from_match(*event.match)};
  std::erase_if(message, [](char character) { return character >= '0' && character <= '9'; });
  return message;
}

/// Marks an exception as recovered if a logger printed its traceback, the job made progress between two such
/// occurrences, and the log continues.
void mark_repeated_caught_exceptions(std::span<LogEvent> events) {
  constexpr int min_step_count = 2;
  constexpr std::int64_t max_trailing_lines = 2;
  std::map<std::string, std::vector<std::span<LogEvent>>> reports_by_message;
  auto error_line = events.end();
  auto report_begin = events.end();  // The ERROR line of the current traceback, if a logger printed it.
  for (auto event = events.begin(); event != events.end(); ++event) {
    if (event->get_kind() == SignatureKind::launcher_exit) return;
    if (event->has_signature_name("run-start")) reports_by_message.clear();
    if (event->has_signature_name("error-line")) error_line = event;
    if (event->has_signature_name("traceback")) {
      const bool is_logged = error_line != events.end() && contains(error_line->match->line, "ERROR") &&
                             event->match->line_number - error_line->match->line_number <= 1;
      report_begin = is_logged ? error_line : events.end();
    }
    if (event->get_kind() != SignatureKind::exception || report_begin == events.end()) continue;
    const auto report_end = std::find_if(event, events.end(), [&](const LogEvent& other) {
      return other.match->line_number - event->match->line_number > max_trailing_lines ||
             other.has_signature_name("traceback");
    });
    if (event->match->line_number < event->log->line_count)
      reports_by_message[get_message_template(*event)].emplace_back(report_begin, report_end);
    report_begin = events.end();
  }
  for (const auto& [message, reports] : reports_by_message) {
    if (count_progress_between(reports.front().front(), reports.back().front()) < min_step_count) continue;
    for (LogEvent& event : reports | std::views::join) {
      if (event.get_kind() == SignatureKind::exception || event.has_signature_name("traceback") ||
          event.has_signature_name("error-line") || event.has_signature_name("failure-phrase"))
        event.is_recovered = true;
    }
  }
}

/// Returns whether `event` reports the end of all training, and not of one epoch or stage.
bool is_end_of_training(const LogEvent& event) {
  static const Regex training{"(?i)(?!^training time)train|optimization"};
  static const Regex part{R"((?i)\b(epoch|round|stage|phase|fold|trial|task)\b(?!'))"};
  return event.has_signature_name("finished") && training.has_match(event.match->get_matched_text()) &&
         !part.has_match(event.match->line) && !event.log->progress.empty() && get_later_progress(event).empty();
}

/// Returns whether `event` can result from ranks that exit at different times.
bool is_shutdown_error(const LogEvent& event) {
  if (event.has_signature_name("sigterm")) return true;
  if (event.in_traceback || event.get_kind() == SignatureKind::launcher_exit ||
      event.has_signature_name("collective-timeout") || event.has_signature_name("fatal-line"))
    return false;
  const Signature& signature = event.get_signature();
  return !signature.has_diagnosis() || signature.cause == Cause::network ||
         signature.kind == SignatureKind::secondary_error;
}

/// Marks the errors after the end of training, if all of them are communication errors and no process failed.
void mark_errors_after_training(std::span<LogEvent> events) {
  const std::span later_events{std::ranges::find_if(events, is_end_of_training), events.end()};
  const auto is_error = [](const LogEvent& event) { return can_be_error(event.get_signature()) && !event.is_warning; };
  const bool has_other_outcome = std::ranges::any_of(later_events, [&](const LogEvent& event) {
    return event.has_signature_name("run-start") || (is_error(event) && !is_shutdown_error(event));
  });
  const bool has_recognized_error = std::ranges::any_of(
      later_events, [&](const LogEvent& event) { return is_error(event) && event.get_signature().has_diagnosis(); });
  if (has_other_outcome || !has_recognized_error) return;
  for (LogEvent& event : later_events) {
    if (is_error(event)) event.is_recovered = event.is_after_training = true;
  }
}

}  // namespace

void classify_outcomes(std::span<LogEvent> events) {
  classify_by_later_progress(events);
  revoke_recovery_before_exit(events);
  mark_repeated_caught_exceptions(events);
  mark_errors_after_training(events);
}

}  // namespace gpucheck
