// Reports packages that select a binary at run time and have none that works, and PyTorch's cuDNN and NCCL.
#pragma once

#include <string>

#include "linkage/python/python_job.hpp"

namespace gpucheck {

enum class BackendCoverage { partial, all_libraries };

/// Returns all_libraries if `package` needs no further audit.
BackendCoverage audit_backend(const PythonJob& job, const PythonPackage& package);

/// Reports a cuDNN or NCCL that is older than the one PyTorch was built for. `label` is "PyTorch 2.8.0", and `severity`
/// is that of a PyTorch that does not work. Returns whether there is a finding.
bool audit_torch_vendor_libraries(const PythonJob& job, const std::string& label, Severity severity);

}  // namespace gpucheck
