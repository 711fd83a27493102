#include "cli/commands/batch/trial_findings.hpp"

#include "base/text.hpp"
#include "diagnosis/diagnose.hpp"
#include "diagnosis/secrets.hpp"

namespace gpucheck {
namespace {

std::vector<std::string> extract_output_tail(const std::string& output) {
  constexpr std::size_t max_line_count = 8;
  constexpr std::size_t max_line_length = 200;
  std::vector<std::string> lines;
  for (const std::string_view line : split_text(output, "\r\n")) {
    if (!trim_whitespace(line).empty()) lines.push_back("| " + make_excerpt(line, max_line_length));
  }
  lines.erase(lines.begin(), lines.end() - std::min(max_line_count, lines.size()));
  return lines;
}

Finding make_command_failure_finding(const TrialResult& trial, const TrialContext& context) {
  const Diagnosis diagnosis =
      diagnose_error(trial.output)
          .value_or(Diagnosis{Cause::application, "", "fix the command, or the pattern of --until"});
  Finding finding{
      .check = "batch.command",
      .cause = diagnosis.cause,
      .summary = fmt::format("the command fails at a batch of {}{}{}", context.batch,
                             diagnosis.summary.empty() ? ", without an out-of-memory error" : ": ", diagnosis.summary),
      .evidence = extract_output_tail(trial.output),
      .fix = diagnosis.fix};
  if (!trial.reason.empty()) finding.evidence.insert(finding.evidence.begin(), trial.reason);
  if (context.batch <= 2 && !context.has_fitting_trial && !context.has_fixed_batch)
    finding.fix += "; if it needs several samples, as batch norm does, pass --min-batch";
  return finding;
}

/// A rank that runs out of memory may block the others, so the search continues if an earlier trial succeeded.
Finding make_command_hang_finding(const TrialResult& trial, const TrialContext& context) {
  Finding finding{
      .check = "batch.hang",
      .severity = context.has_fitting_trial ? Severity::warn : Severity::fail,
      .summary = context.has_fitting_trial ? "the command hangs at some sizes, which count as not fitting"
                                           : "the command hangs",
      .evidence = extract_output_tail(trial.output),
      .fix = "if the command is only slow or prints nothing, raise --timeout, or print a line for each step"};
  finding.evidence.insert(finding.evidence.begin(), fmt::format("at a batch of {} {}", context.batch, trial.reason));
  return finding;
}

}  // namespace

std::optional<Finding> evaluate_trial_status(const TrialResult& trial, const TrialContext& context) {
  if (trial.status == TrialStatus::failed) return make_command_failure_finding(trial, context);
  if (trial.status == TrialStatus::hung) return make_command_hang_finding(trial, context);
  if (trial.status == TrialStatus::memory_not_freed) {
    return Finding{
        .check = "batch.not-freed",
        .cause = Cause::gpu_memory,
        .summary = "memory was not freed after a trial, so later trials would be invalid",
        .evidence = {trial.reason},
        .fix = "look in nvidia-smi for a process that the command started through a daemon, or for another user's"};
  }
  if (trial.status == TrialStatus::stopped) {
    return Finding{.check = "batch.incomplete",
                   .summary = context.is_interrupted ? "the search was interrupted" : "the search reached --time-limit",
                   .fix = "run it again; --min-batch and --max-batch shorten it"};
  }
  return std::nullopt;
}

Finding make_inferred_oom_finding(const TrialResult& trial, Index batch) {
  return {.check = "batch.disguised",
          .severity = Severity::note,
          .cause = Cause::gpu_memory,
          .summary = "a library's error counts as out of memory, because a smaller batch succeeds",
          .evidence = {fmt::format("at a batch of {}: {}", batch, trial.reason)},
          .fix = "if it recurs at the recommended size, run with CUDA_LAUNCH_BLOCKING=1 to see the first error"};
}

Findings evaluate_last_trial(const TrialResult& last_trial, std::span<const BatchTrial> trials) {
  Findings findings;
  // If any size failed, the program reports a real out-of-memory error with a different message.
  if (!last_trial.oom_message.empty() && std::ranges::all_of(trials, &BatchTrial::fits)) {
    findings.push_back(
        {.check = "batch.mention",
         .severity = Severity::warn,
         .cause = Cause::gpu_memory,
         .summary = "the command continued, but its output contains an out-of-memory message",
         .evidence = {last_trial.oom_message},
         .fix = "if that line reports an error that was caught, the batch does not fit: search from a smaller size"});
  }
  if (!last_trial.memory_increasing) return findings;
  findings.push_back({.check = "batch.still-growing",
                      .severity = Severity::warn,
                      .cause = Cause::gpu_memory,
                      .summary = "memory use was still increasing when the last trial ended",
                      .evidence = {fmt::format("it increased throughout the last part of the {} trial",
                                               format_duration(last_trial.monitored_time))},
                      .fix = "let each trial run longer, with a later --until or a longer --trial-time"});
  return findings;
}

std::string format_peak_memory(const MemorySample& peak) {
  if (peak.used_bytes == 0) return "had no measurable memory use on this host's devices";
  return fmt::format("peaked at {} of {}", format_size(peak.used_bytes), format_size(peak.capacity_bytes));
}

}  // namespace gpucheck
