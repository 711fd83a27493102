// Detects a loss that is NaN or infinite until the end of a log. Most programs continue without an error.
#include "diagnosis/log/failure_analysis.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.hpp"

namespace gpucheck {

std::optional<FailureAnalysis> evaluate_loss(const LoggedJob& job) {
  constexpr std::ptrdiff_t min_report_count = 3;  // Loss scaling skips single steps.
  const std::vector<const LogEvent*> events = job.find_events("non-finite-loss");
  for (auto log_begin = events.begin(); log_begin != events.end();) {
    const ScannedLog& log = *(*log_begin)->log;
    const auto log_end =
        std::find_if(log_begin, events.end(), [&](const LogEvent* event) { return event->log != &log; });
    std::int64_t finite_loss_end = 0;
    for (const ProgressMark& mark : log.progress) finite_loss_end = std::max(finite_loss_end, mark.finite_loss_end);
    const auto first = std::find_if(log_begin, log_end,
                                    [&](const LogEvent* event) { return event->match->offset >= finite_loss_end; });
    log_begin = log_end;
    if (log_end - first < min_report_count) continue;
    const LogEvent* const last = *(log_end - 1);
    const std::optional<std::int64_t> first_step = find_preceding_step(**first);
    const bool is_single_step =
        first_step && first_step == find_preceding_step(*last) && (*first)->origin.rank != last->origin.rank;
    if (is_single_step) continue;
    return FailureAnalysis{
        .cause = Cause::application,
        .summary = fmt::format("the loss is NaN or infinite from {} to the end of the log",
                               first_step ? "step " + format_integer(*first_step) : "the first quoted line"),
        .fix =
            "resume from a checkpoint before that step with a lower learning rate or gradient clipping, use bf16 "
            "instead of fp16, and inspect that step's data",
        .quoted_events = {*first, last},
        .candidates = {{Cause::application, "the NaN recurs at the same step from the same checkpoint"},
                       {Cause::hardware, "the step passes on other hosts; `gpucheck --only compute` tests each GPU"}},
        .severity = Severity::warn};
  }
  return std::nullopt;
}

}  // namespace gpucheck
