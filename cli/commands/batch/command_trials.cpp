#include "cli/commands/batch/command_trials.hpp"

#include <system_error>

#include "base/text.hpp"
#include "cli/commands/batch/trial_findings.hpp"

namespace gpucheck {
namespace {

/// Throws UsageError.
std::vector<AllocatorHistory> read_recorded_histories(const AllocationRecorder& recorder) {
  if (recorder.uses_cudnn_benchmark()) throw UsageError{"cudnn.benchmark selects workspaces by the free memory"};
  std::vector<AllocatorHistory> histories;
  for (const fs::path& path : recorder.list_snapshots())
    std::ranges::move(read_memory_snapshot(path), std::back_inserter(histories));
  return histories;
}

}  // namespace

CommandTrials::CommandTrials(const Settings& settings, const BatchOptions& options, const fs::path& scratch_root,
                             const SearchListener& listener, MemorySampler& sampler, Findings& findings)
    : settings_{settings},
      listener_{listener},
      sampler_{sampler},
      findings_{findings},
      config_{options.command,  scratch_root,
              options.goal,     settings.device,
              settings.timeout, [this](Index size, Seconds elapsed) { return should_continue_search(size, elapsed); }},
      runner_{config_, sampler} {}

bool CommandTrials::run_trial(Index size) {
  launch_trial(size);
  return evaluate_trial(size);
}

std::vector<AllocatorHistory> CommandTrials::launch_trial(Index size) {
  std::optional<AllocationRecorder> recorder;
  try {
    if (is_recording_) recorder.emplace(config_.scratch_root / fmt::format("agent-{}", trials_.size()));
  } catch (const std::system_error& error) {
    stop_recording(fmt::format("cannot write the Python agent: {}", error.what()));
  }
  try {
    last_trial_ = runner_.run_trial(size, recorder ? &*recorder : nullptr);
  } catch (const std::system_error& error) {
    throw UsageError{fmt::format("cannot run the command: {}", error.what())};
  }
  std::vector<AllocatorHistory> histories;
  if (recorder && last_trial_.status == TrialStatus::ok) histories = evaluate_recording(*recorder);
  const bool fits = last_trial_.status == TrialStatus::ok;
  trials_.push_back({size, fits, last_trial_.peak.used_bytes, last_trial_.monitored_time.count(), last_trial_.status});
  listener_.show_message(fmt::format("batch {}: {} after {}; it {}", format_integer(size),
                                     get_enum_name(last_trial_.status), format_duration(last_trial_.monitored_time),
                                     format_peak_memory(last_trial_.peak)));
  return histories;
}

bool CommandTrials::evaluate_trial(Index size) {
  const bool fits = last_trial_.status == TrialStatus::ok;
  const TrialContext context{.batch = size,
                             .has_fitting_trial = std::ranges::any_of(trials_, &BatchTrial::fits),
                             .has_fixed_batch = settings_.batch.batch_size.has_value(),
                             .is_interrupted = listener_.is_interrupted()};
  if (std::optional<Finding> finding = evaluate_trial_status(last_trial_, context)) {
    findings_.push_back(std::move(*finding));
  } else if (last_trial_.is_inferred && !std::exchange(has_reported_inferred_oom_, true)) {
    findings_.push_back(make_inferred_oom_finding(last_trial_, size));
  }
  if (const auto reason = fits && !context.has_fixed_batch ? sampler_.get_allocation_limit_reason() : std::nullopt) {
    findings_.push_back({.check = "batch.shared-gpu",
                         .cause = Cause::gpu_memory,
                         .summary = "the search stopped, because it would fill a GPU that another process uses",
                         .evidence = {*reason},
                         .fix = "choose a free GPU with CUDA_VISIBLE_DEVICES, or set a memory limit with --memory"});
  }
  if (fits) {
    successful_trials_[size] = last_trial_;
    audit_.record_trial(size, last_trial_.peak.used_bytes, last_trial_.evidence);
    retract_stalled_trials();
  }
  return trials_.back().fits;
}

bool CommandTrials::reuse_trial(Index size) {
  const auto trial = successful_trials_.find(size);
  if (trial == successful_trials_.end()) return false;
  last_trial_ = trial->second;
  return true;
}

bool CommandTrials::run_comparison_trial(Index largest) {
  const Index candidate = audit_.choose_comparison_batch(largest).value_or(0);
  const Index size = settings_.batch.range.round_down_batch(candidate);
  if (size == 0) return false;
  const TrialResult previous_trial = last_trial_;
  run_trial(size);
  // The report describes the trial at --batch-size.
  if (settings_.batch.batch_size) last_trial_ = previous_trial;
  return true;
}

void CommandTrials::stop_recording(std::string reason) {
  is_recording_ = false;
  recording_stop_reason_ = std::move(reason);
}

bool CommandTrials::should_continue_search(Index size, Seconds elapsed) const {
  listener_.show_progress(fmt::format("testing a batch of {}", size), elapsed);
  return !listener_.is_interrupted() && (!settings_.time_limit || get_elapsed_time(start_) < *settings_.time_limit);
}

std::vector<AllocatorHistory> CommandTrials::evaluate_recording(const AllocationRecorder& recorder) {
  std::vector<AllocatorHistory> histories;
  try {
    histories = read_recorded_histories(recorder);
    if (histories.empty())
      stop_recording(successful_trials_.empty() ? "" : "a process did not save its allocation history");
  } catch (const UsageError& error) {
    stop_recording(error.what());
  }
  if (std::ranges::any_of(histories, &AllocatorHistory::has_out_of_memory_event)) {
    last_trial_.status = TrialStatus::out_of_memory;
    last_trial_.reason = "the program caught an out-of-memory error from PyTorch's allocator";
  }
  return histories;
}

void CommandTrials::retract_stalled_trials() {
  const std::optional<Index> stalled_batch = audit_.find_first_stalled_batch();
  if (!stalled_batch || *stalled_batch >= first_stalled_batch_.value_or(max_batch_size + 1)) return;
  if (!first_stalled_batch_) {
    findings_.push_back(
        {.check = "batch.hang",
         .severity = Severity::warn,
         .summary = "the command seems to hang at some sizes, which count as not fitting",
         .evidence = {fmt::format("at a batch of {} its memory use no longer increased with the batch size",
                                  format_integer(*stalled_batch))},
         .fix = "if it was training, print a line after each step, and replace --trial-time with --until REGEX"});
  }
  first_stalled_batch_ = stalled_batch;
  listener_.show_message(
      fmt::format("batch {} and above count as hung: memory use did not increase with the batch size",
                  format_integer(*stalled_batch)));
  for (BatchTrial& trial : trials_) {
    if (!trial.fits || trial.batch < *stalled_batch) continue;
    trial.fits = false;
    trial.status = TrialStatus::hung;
  }
}

}  // namespace gpucheck
