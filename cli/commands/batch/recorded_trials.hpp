// Runs the recorded trials that a PredictedSearch chooses.
#pragma once

#include "cli/commands/batch/command_trials.hpp"
#include "workload/boundary_search.hpp"
#include "workload/snapshot/predicted_search.hpp"

namespace gpucheck {

/// Runs trials until `predicted_search` ends or a finding is a failure. Also adds each result to `boundary_search`,
/// which continues if the prediction is not confirmed.
void run_recorded_trials(CommandTrials& trials, const BatchRange& range, PredictedSearch& predicted_search,
                         BoundarySearch& boundary_search);

}  // namespace gpucheck
