#include "cli/commands/batch/command_search.hpp"

#include "base/text.hpp"
#include "checks/batch/batch_report.hpp"
#include "cli/commands/batch/recorded_trials.hpp"
#include "cli/commands/batch/trial_findings.hpp"

namespace gpucheck {
namespace {

struct CommandWorkload {
  std::vector<std::string> command;
};
GPUCHECK_REPORT_JSON(CommandWorkload, (command, "command"))

/// The "batch" section of the report, for a search over a command.
struct CommandSearchSection {
  CommandWorkload workload;
  Engine engine = Engine::command;
  bool is_estimate = false;
  std::optional<Index> max_per_gpu, recommended_per_gpu, accumulation_steps, global_batch;
  std::optional<Index> predicted_max_per_gpu;
  // These three describe the last trial.
  std::optional<std::int64_t> peak_bytes;
  std::optional<double> monitored_seconds;
  std::optional<bool> memory_increasing;
  std::vector<BatchTrial> trials;
};
GPUCHECK_REPORT_JSON(CommandSearchSection, (workload, "workload"), (engine, "engine"),
                     (predicted_max_per_gpu, "predicted_max_per_gpu"), (is_estimate, "estimate"),
                     (max_per_gpu, "max_per_gpu"), (recommended_per_gpu, "recommended_per_gpu"),
                     (accumulation_steps, "accumulation_steps"), (global_batch, "global_batch"),
                     (peak_bytes, "peak_bytes"), (monitored_seconds, "watched_seconds"),
                     (memory_increasing, "still_growing"), (trials, "trials"))

class CommandSearch {
 public:
  CommandSearch(const Settings& settings, const BatchOptions& options, const fs::path& scratch_root,
                const SearchListener& listener, MemorySampler& sampler)
      : settings_{settings},
        batch_{settings.batch},
        rank_count_{options.rank_count.value_or(1)},
        listener_{listener},
        range_{batch_.batch_size ? BatchRange{*batch_.batch_size, *batch_.batch_size} : batch_.range},
        section_{.workload = {options.command}},
        trials_{settings, options, scratch_root, listener, sampler, report_.findings} {}

  BatchReport run_search() && {
    BoundarySearch search{range_};
    if (const std::optional<PredictedBoundary> boundary = predict_boundary(search)) {
      confirm_recommendation(boundary->max_batch, boundary->safe_batch, /*reuses_trials=*/true);
    } else {
      find_boundary(search);
      const Index largest = search.get_max_batch();
      if (!trials_.has_failed() && largest == 0) report_no_fitting_size();
      if (!trials_.has_failed() && !is_batch_verified(largest)) report_unverified_size(largest);
      if (!trials_.has_failed()) confirm_recommendation(largest, choose_safe_batch(search), /*reuses_trials=*/false);
    }
    if (trials_.has_failed() && search.get_max_batch() > 0 && is_batch_verified(search.get_max_batch())) {
      report_.lines.push_back(
          fmt::format("the largest batch that succeeded: {}", format_integer(search.get_max_batch())));
    }
    section_.trials = trials_.get_trials();
    report_.section = section_;
    return std::move(report_);
  }

 private:
  /// Runs recorded trials, and adds them to `search`. Returns nullopt unless they confirm a prediction.
  std::optional<PredictedBoundary> predict_boundary(BoundarySearch& search) {
    if (settings_.device != DeviceKind::cuda) return std::nullopt;
    PredictedSearch predicted_search{range_, settings_.memory_bytes, /*can_test_next_size=*/!batch_.global_batch};
    run_recorded_trials(trials_, range_, predicted_search, search);
    section_.predicted_max_per_gpu = predicted_search.get_first_prediction();
    if (trials_.has_failed()) return std::nullopt;
    if (const std::string& reason = predicted_search.get_abandon_reason(); !reason.empty()) {
      listener_.show_message(fmt::format("continuing without a prediction: {}", reason));
      report_.lines.push_back(fmt::format("found by trials alone: {}", reason));
    }
    if (!predicted_search.get_boundary() || trials_.get_first_stalled_batch()) return std::nullopt;
    report_.lines.push_back(fmt::format(
        "a replay of the script's PyTorch allocations predicted a limit of {}, with {} outside the allocator",
        format_integer(section_.predicted_max_per_gpu.value()), format_size(predicted_search.get_overhead_bytes())));
    return predicted_search.get_boundary();
  }

  void find_boundary(BoundarySearch& search) {
    std::set<Index> compared_sizes;
    while (true) {
      // Any trial, including a recorded one, can show that an earlier one had stalled.
      if (const auto stalled = trials_.get_first_stalled_batch(); stalled && *stalled <= search.get_max_batch())
        search.record_failure(*stalled);
      if (trials_.has_failed()) return;
      if (const std::optional<Index> size = search.choose_next_batch()) {
        if (trials_.run_trial(*size)) {
          search.record_success(*size, trials_.get_last_trial().peak);
        } else {
          search.record_failure(*size);
        }
      } else if (search.get_max_batch() == 0 || !compared_sizes.insert(search.get_max_batch()).second ||
                 !trials_.run_comparison_trial(search.get_max_batch())) {
        return;
      }
    }
  }

  /// The minimum size has no smaller size to compare with, so it is verified if a larger size ran out of memory.
  [[nodiscard]] bool is_batch_verified(Index largest) const {
    const bool ran_out_of_memory =
        std::ranges::count(trials_.get_trials(), std::optional{TrialStatus::out_of_memory}, &BatchTrial::status) > 0;
    return trials_.has_training_evidence(largest) || (largest == range_.get_first_size() && ran_out_of_memory);
  }

  void report_unverified_size(Index largest) {
    report_.findings.push_back(
        {.check = "batch.unverified",
         .cause = Cause::application,
         .summary = fmt::format("no evidence that the command trained at a batch of {}", format_integer(largest)),
         .evidence = {"it printed nothing in the second half of --trial-time, and no smaller batch used less memory",
                      "a hung process that busy-waits is indistinguishable from this"},
         .fix = "print a line after each training step, and replace --trial-time with --until REGEX"});
  }

  void report_no_fitting_size() {
    section_.max_per_gpu = 0;
    report_.findings.push_back(
        {.check = "batch.memory",
         .cause = Cause::gpu_memory,
         .summary = fmt::format("a batch of {} does not fit", range_.get_first_size()),
         .evidence = {trials_.get_last_trial().reason},
         .fix = "use a smaller batch or shorter sequences, mixed precision, checkpointing or sharding"});
  }

  /// Returns 90% of `size`, rounded to a size in `range_`.
  [[nodiscard]] Index apply_safety_margin(Index size) const {
    return std::max(range_.get_first_size(), range_.round_down_batch((9 * size + 4) / 10));
  }

  [[nodiscard]] Index choose_safe_batch(const BoundarySearch& search) const {
    const Index largest = search.get_max_batch();
    const MemorySample peak = search.get_largest_peak();
    const bool has_headroom = largest == range_.get_last_size() && peak.used_bytes < peak.capacity_bytes / 10 * 9;
    return has_headroom ? largest : apply_safety_margin(largest);
  }

  void record_recommendation(Accumulation accumulation) {
    report_.summary += fmt::format("; use {}", format_integer(accumulation.per_gpu));
    section_.recommended_per_gpu = accumulation.per_gpu;
    section_.accumulation_steps = accumulation.step_count;
    section_.global_batch = accumulation.per_gpu * rank_count_ * accumulation.step_count;
    std::ranges::move(
        format_recommendation(accumulation, rank_count_, batch_.global_batch, section_.max_per_gpu.value_or(0)),
        std::back_inserter(report_.lines));
  }

  /// Tests the recommended size, because a smaller batch can fragment memory more, or select another algorithm.
  void confirm_recommendation(Index largest, Index max_per_gpu, bool reuses_trials) {
    constexpr int max_attempt_count = 3;
    const bool reached_range_end = largest == range_.get_last_size();
    report_.summary = batch_.batch_size ? fmt::format("a batch of {} fits", format_integer(largest))
                                        : fmt::format("largest batch {}{}", format_integer(largest),
                                                      reached_range_end ? " (--max-batch)" : "");
    if (batch_.batch_size) return report_last_trial(largest);
    section_.max_per_gpu = largest;
    if (largest > max_batch_size - range_.step) {
      report_.findings.push_back(
          {.check = "batch.command",
           .cause = Cause::application,
           .summary = "no batch is too large, so the command probably ignores the batch size",
           .fix =
               "check that {batch} reaches the program's batch size, and that a trial lasts through a training step"});
      return;
    }
    for (int attempt = 0; attempt < max_attempt_count && max_per_gpu > 0; ++attempt) {
      const Accumulation accumulation = batch_.global_batch
                                            ? plan_accumulation(*batch_.global_batch, rank_count_, max_per_gpu, range_)
                                            : Accumulation{max_per_gpu, 1};
      const bool fits =
          (reuses_trials && trials_.reuse_trial(accumulation.per_gpu)) || trials_.run_trial(accumulation.per_gpu);
      if (fits && !trials_.has_failed()) {
        record_recommendation(accumulation);
        return report_last_trial(accumulation.per_gpu);
      }
      if (trials_.has_failed()) return;
      report_.findings.push_back(
          {.check = "batch.not-monotone",
           .severity = Severity::warn,
           .cause = Cause::gpu_memory,
           .summary = "a batch failed although a larger one succeeded",
           .evidence = {fmt::format("{} succeeded, but {} failed", largest, accumulation.per_gpu)},
           .fix = "memory use varies between runs: put the longest samples first, and leave a wide margin"});
      max_per_gpu =
          range_.round_down_batch(std::min(accumulation.per_gpu - 1, apply_safety_margin(accumulation.per_gpu)));
    }
    report_.findings.push_back(
        {.check = "batch.memory",
         .cause = Cause::gpu_memory,
         .summary = "no batch size succeeded reliably enough to recommend",
         .fix = fmt::format("search again with --max-batch {}", std::max(range_.get_first_size(), largest / 2))});
  }

  void report_last_trial(Index size) {
    const TrialResult& last_trial = trials_.get_last_trial();
    section_.peak_bytes = last_trial.peak.used_bytes;
    section_.monitored_seconds = last_trial.monitored_time.count();
    section_.memory_increasing = last_trial.memory_increasing;
    report_.lines.push_back(fmt::format("a batch of {} was monitored for {}, and {}", format_integer(size),
                                        format_duration(last_trial.monitored_time),
                                        format_peak_memory(last_trial.peak)));
    report_.lines.emplace_back(
        "this is valid only if a trial processes the longest samples first, and runs at least two optimizer steps");
    std::ranges::move(evaluate_last_trial(last_trial, trials_.get_trials()), std::back_inserter(report_.findings));
  }

  const Settings& settings_;
  const BatchRequest& batch_;
  int rank_count_;
  const SearchListener& listener_;
  BatchRange range_;
  CommandSearchSection section_;
  BatchReport report_;
  CommandTrials trials_;
};

std::unique_ptr<MemorySampler> select_memory_sampler(const Settings& settings) {
  if (settings.device == DeviceKind::cpu) return make_rss_sampler(settings.memory_bytes.value());
  try {
    return make_gpu_memory_sampler(settings.memory_bytes);
  } catch (const std::runtime_error&) {
    // Without a sampler, the search needs --batch-size or --max-batch as its bound, and cannot enforce --memory.
    if (settings.memory_bytes || (!settings.batch.batch_size && settings.batch.range.max_size == max_batch_size)) throw;
    return std::make_unique<MemorySampler>();
  }
}

}  // namespace

Report run_command_search(const Settings& settings, const BatchOptions& options, const fs::path& scratch_root,
                          const SearchListener& listener) {
  const auto start = Clock::now();
  Report report{.stages = {{}}};
  report.sections["device"] = settings.device;
  try {
    const auto sampler = select_memory_sampler(settings);
    listener.show_message(
        "the command will run several times, with GPUCHECK_TRIAL=1, and its side effects will repeat");
    add_batch_report(CommandSearch{settings, options, scratch_root, listener, *sampler}.run_search(), report,
                     report.stages[0], report.findings);
  } catch (const UsageError&) {
    throw;
  } catch (const std::runtime_error& error) {
    report.findings.push_back({.check = "batch.driver",
                               .cause = Cause::driver,
                               .summary = "GPU memory cannot be monitored",
                               .evidence = {error.what()},
                               .fix = "run this where nvidia-smi works; or monitor host memory with --device cpu "
                                      "--memory SIZE; or bisect without monitoring, with --max-batch and no --memory"});
  }
  finalize_standalone_stage(report, get_elapsed_time(start));
  return report;
}

}  // namespace gpucheck
