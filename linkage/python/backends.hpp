// Simulates the packages that select a binary at run time. Each function follows the loader code of its package.
#pragma once

#include <optional>
#include <string>

#include "linkage/python/python_job.hpp"

namespace gpucheck {

struct BackendSelection {
  std::optional<Finding> finding;                     // The package rejects the environment before it loads a binary.
  std::optional<LoaderModel> process;                 // After the package has loaded its binaries.
  LoadProblems problems;                              // The selected binaries do not load.
  std::string outcome = "would not load its binary";  // As in LoadFailure.
  std::string advice;                                 // The fix for `problems`, if the general advice does not apply.
  bool is_optional = false;                           // The package imports despite `problems`, and a part of it works.
};

/// The caller sets the check and the severity of a finding. The job's PyTorch must load.
using BackendSelector = BackendSelection (*)(const PythonJob& job, const std::string& directory);

/// Returns null if `package` has no simulation.
[[nodiscard]] BackendSelector find_backend_selector(std::string_view package);

}  // namespace gpucheck
