#include "cli/commands/batch/recorded_trials.hpp"

namespace gpucheck {
namespace {

/// True if only a successful trial at a smaller size can show whether `trial` ran out of memory.
bool requires_baseline_trial(const TrialResult& trial) {
  return trial.has_library_error || (trial.status == TrialStatus::ok && !trial.oom_message.empty());
}

void run_recorded_trial(CommandTrials& trials, const BatchRange& range, PredictedSearch& predicted_search,
                        BoundarySearch& boundary_search) {
  const Index size = predicted_search.get_next_batch().value();
  std::vector<AllocatorHistory> histories = trials.launch_trial(size);
  const TrialResult& trial = trials.get_last_trial();
  // The agent's entry in PYTHONPATH can cause a failure, as with PYTHONPATH=${PYTHONPATH:-.} in a shell script.
  const bool may_be_agent_failure =
      trials.is_recording() && (trial.status == TrialStatus::failed || trial.status == TrialStatus::hung);
  if (trials.get_trials().size() == 1 &&
      (may_be_agent_failure || (size > range.get_first_size() && requires_baseline_trial(trial)))) {
    if (may_be_agent_failure)
      trials.stop_recording("the first trial did not succeed with the Python agent in PYTHONPATH");
    trials.clear_runner_history();
    return predicted_search.abandon_search(trials.get_recording_stop_reason());
  }
  if (!trials.evaluate_trial(size)) {
    boundary_search.record_failure(size);
    return predicted_search.record_failure();
  }
  boundary_search.record_success(size, trial.peak);
  if (!trials.is_recording()) return predicted_search.abandon_search(trials.get_recording_stop_reason());
  predicted_search.record_success(std::move(histories), trial.recorded_peak);
}

}  // namespace

void run_recorded_trials(CommandTrials& trials, const BatchRange& range, PredictedSearch& predicted_search,
                         BoundarySearch& boundary_search) {
  if (predicted_search.get_next_batch()) trials.start_recording();
  while (!trials.has_failed() && predicted_search.get_next_batch())
    run_recorded_trial(trials, range, predicted_search, boundary_search);
}

}  // namespace gpucheck
