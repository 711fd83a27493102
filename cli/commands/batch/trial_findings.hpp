// Turns the result of a trial of the user's command into findings.
#pragma once

#include <span>

#include "diagnosis/finding.hpp"
#include "monitor/command_trial.hpp"
#include "workload/batch_search.hpp"

namespace gpucheck {

/// The state of the search, which determines the severity and the fix of a trial's finding.
struct TrialContext {
  Index batch = 0;
  bool has_fitting_trial = false;
  bool has_fixed_batch = false;  // --batch-size was given.
  bool is_interrupted = false;
};

/// Returns nullopt if the status of `trial` is ok or out_of_memory.
[[nodiscard]] std::optional<Finding> evaluate_trial_status(const TrialResult& trial, const TrialContext& context);

/// Returns the note for a `trial` whose out-of-memory status was inferred from a library's error.
[[nodiscard]] Finding make_inferred_oom_finding(const TrialResult& trial, Index batch);

/// Returns warnings if `last_trial`, which confirmed the result, may have underestimated the memory use.
[[nodiscard]] Findings evaluate_last_trial(const TrialResult& last_trial, std::span<const BatchTrial> trials);

/// Completes "the trial ...".
[[nodiscard]] std::string format_peak_memory(const MemorySample& peak);

}  // namespace gpucheck
