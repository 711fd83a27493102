#include "diagnosis/log/interruption.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace gpucheck {
namespace {

bool is_unresolved_error(const LogEvent& event) {
  return is_failure_kind(event.get_kind()) && !event.is_warning && !event.is_recovered && !event.is_suppressed;
}

bool is_interruption(const LogEvent& event) { return event.get_signature().cause == Cause::interrupted; }

/// The scheduler ends all processes. A signal can also be a launcher's response to the failure of another rank.
bool is_scheduler_action(const LogEvent& event) {
  return event.has_signature_name("time-limit") || event.has_signature_name("preempted") ||
         event.has_signature_name("cancelled");
}

bool is_disconnection(const LogEvent& event) {
  return event.has_signature_name("peer-disconnected") || event.has_signature_name("worker-exited");
}

bool is_task_exit_report(const LogEvent& event) {
  return event.get_kind() == SignatureKind::launcher_exit && contains(event.match->line, "srun: error: ");
}

/// Returns whether `event` is an exit report that any interruption produces.
bool is_termination_report(const LogEvent& event) {
  static const Regex termination{
      "^(?:srun: (?:Job step aborted|Force Terminated|error: .*: (?:Terminated|Interrupt|Hangup|.* code 143))|closing "
      "signal|"
      "SignalException|ChildFailedError|ProcessExitedException|Primary job|BAD TERMINATION|noticed that process rank)"};
  return event.get_kind() == SignatureKind::launcher_exit && termination.has_match(event.match->get_text_from_match());
}

/// Returns whether `event` shows that a process failed without an interruption.
bool is_independent_failure(const LogEvent& event) {
  return is_unresolved_error(event) && !is_interruption(event) && !is_disconnection(event) &&
         !is_termination_report(event) &&
         (event.get_kind() <= SignatureKind::launcher_exit || event.has_signature_name("fatal-line"));
}

bool is_same_process(const LineOrigin& left, const LineOrigin& right) {
  return left.rank == right.rank && left.label == right.label && left.pid == right.pid;
}

/// Suppresses the errors that follow an interruption in its log, until the job starts again. An error that identifies
/// its cause remains, because Slurm reports an OOM kill after it cancels the step.
void suppress_teardown_errors(std::span<LogEvent> events) {
  const LogEvent* interruption = nullptr;
  for (LogEvent& event : events) {
    if (interruption != nullptr && (event.log != interruption->log || event.has_signature_name("run-start") ||
                                    count_progress_between(*interruption, event) >= min_recovery_steps))
      interruption = nullptr;
    if (!is_unresolved_error(event)) continue;
    if (is_interruption(event)) {
      if (interruption == nullptr || is_scheduler_action(event)) interruption = &event;
    } else if (interruption != nullptr && is_scheduler_action(*interruption)) {
      event.is_suppressed = event.get_kind() > SignatureKind::specific_error;
    } else if (interruption != nullptr) {
      // torchrun exits with status 1 after a signal.
      event.is_suppressed =
          is_disconnection(event) || is_task_exit_report(event) ||
          (event.get_kind() == SignatureKind::exception && is_same_process(event.origin, interruption->origin));
    }
  }
}

/// Returns the first action of the scheduler that no failure precedes in its log, and suppresses those that one does.
const LogEvent* find_scheduler_action(std::span<LogEvent> events) {
  const LogEvent* action = nullptr;
  const ScannedLog* failed_log = nullptr;
  for (LogEvent& event : events) {
    if (is_independent_failure(event)) failed_log = event.log;
    if (!is_unresolved_error(event) || !is_scheduler_action(event)) continue;
    event.is_suppressed = event.log == failed_log;
    // Slurm can report the cancellation of a step before the job's time limit.
    if (!event.is_suppressed && (action == nullptr || action->has_signature_name("cancelled"))) action = &event;
  }
  return action;
}

}  // namespace

void resolve_interruptions(std::span<LogEvent> events) {
  const auto is_active_interruption = [](const LogEvent& event) {
    return is_interruption(event) && is_unresolved_error(event);
  };
  if (std::ranges::none_of(events, is_active_interruption)) return;
  suppress_teardown_errors(events);
  const LogEvent* const action = find_scheduler_action(events);
  const bool has_failure = std::ranges::any_of(events, is_independent_failure);
  // A signal without a failure is the root cause. A rank that first lost its peer reports that instead.
  const bool is_interrupted = action != nullptr || !has_failure;
  for (LogEvent& event : events) {
    if (&event == action) continue;
    const bool is_consequence =
        is_interruption(event)
            ? action != nullptr || has_failure
            : is_interrupted && (is_termination_report(event) || (action != nullptr && is_disconnection(event)));
    if (is_consequence) event.is_suppressed = true;
  }
}

}  // namespace gpucheck
