// Determines from the rest of a log whether the job continued after each error.
#pragma once

#include <span>

#include "diagnosis/log/job.hpp"

namespace gpucheck {

/// Sets `in_traceback`, `is_recovered` and `is_after_training` for `events`, which belong to one log.
void classify_outcomes(std::span<LogEvent> events);

}  // namespace gpucheck
