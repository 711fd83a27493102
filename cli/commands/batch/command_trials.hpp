// Runs the trials of the user's command, optionally with the recording agent, and keeps their results and findings.
#pragma once

#include "cli/commands/batch/command_search.hpp"
#include "workload/snapshot/memory_snapshot.hpp"
#include "workload/timed_trials.hpp"

namespace gpucheck {

class CommandTrials {
 public:
  /// Appends the findings of each trial to `findings`. All references except `scratch_root` must outlive this object.
  CommandTrials(const Settings& settings, const BatchOptions& options, const fs::path& scratch_root,
                const SearchListener& listener, MemorySampler& sampler, Findings& findings);

  /// Launches and evaluates a trial. Returns true if `size` fits.
  bool run_trial(Index size);
  /// Returns the allocator histories, if the trial was recorded and succeeded. Throws UsageError.
  std::vector<AllocatorHistory> launch_trial(Index size);
  /// Adds the findings of the last trial, which ran at `size`. Returns true if it fits.
  bool evaluate_trial(Index size);
  /// Evaluates the next trial as if none had succeeded.
  void clear_runner_history() { runner_.clear_history(); }
  /// Makes an earlier successful trial at `size` the last one. Returns false if there is none.
  bool reuse_trial(Index size);
  /// Runs a smaller size if the trial at `largest` was timed and no trial is close enough to compare memory peaks.
  bool run_comparison_trial(Index largest);

  void start_recording() { is_recording_ = true; }
  /// Later trials run without the agent. `reason` is for display, and may be empty.
  void stop_recording(std::string reason);
  [[nodiscard]] bool is_recording() const { return is_recording_; }
  [[nodiscard]] const std::string& get_recording_stop_reason() const { return recording_stop_reason_; }

  [[nodiscard]] bool has_failed() const { return contains_failure(findings_); }
  [[nodiscard]] const std::vector<BatchTrial>& get_trials() const { return trials_; }
  [[nodiscard]] const TrialResult& get_last_trial() const { return last_trial_; }
  /// False if the trial at `size` was timed, and may have hung.
  [[nodiscard]] bool has_training_evidence(Index size) const { return audit_.has_evidence(size); }
  /// Returns the first batch size at which timed trials stopped using more memory.
  [[nodiscard]] std::optional<Index> get_first_stalled_batch() const { return first_stalled_batch_; }

 private:
  [[nodiscard]] bool should_continue_search(Index size, Seconds elapsed) const;
  /// Returns the histories of the last trial. Updates its status if they show an out-of-memory error, because a script
  /// that skips such a batch may print nothing about it.
  std::vector<AllocatorHistory> evaluate_recording(const AllocationRecorder& recorder);
  /// Marks all trials from the first stalled batch size as hung.
  void retract_stalled_trials();

  const Settings& settings_;
  const SearchListener& listener_;
  MemorySampler& sampler_;
  Findings& findings_;
  TrialConfig config_;
  TrialRunner runner_;
  Clock::time_point start_ = Clock::now();
  std::vector<BatchTrial> trials_;
  TrialResult last_trial_;
  std::map<Index, TrialResult> successful_trials_;
  TimedTrialAudit audit_;
  std::optional<Index> first_stalled_batch_;
  bool has_reported_inferred_oom_ = false;
  bool is_recording_ = false;
  std::string recording_stop_reason_;
};

}  // namespace gpucheck
