// Checks run-time compilation by Triton, torch.compile, DeepSpeed and torch.utils.cpp_extension.
#pragma once

#include "linkage/python/python_job.hpp"

namespace gpucheck {

/// Returns a finding for each faulty component that the job may need, and one note for all other faulty components.
[[nodiscard]] Findings audit_toolchain(const PythonJob& job);

}  // namespace gpucheck
