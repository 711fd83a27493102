// Determines whether a time limit, a cancellation or a signal caused a job's errors, or resulted from them.
#pragma once

#include <span>

#include "diagnosis/log/job.hpp"

namespace gpucheck {

/// Sets `is_suppressed` for the errors that an interruption caused, and for an interruption that a failure caused.
/// `events` are those of all logs.
void resolve_interruptions(std::span<LogEvent> events);

}  // namespace gpucheck
