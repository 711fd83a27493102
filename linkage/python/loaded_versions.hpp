// Identifies the cuDNN and the NCCL that a simulated process has loaded.
#pragma once

#include <optional>

#include "linkage/cuda_versions.hpp"
#include "linkage/loader_model.hpp"
#include "linkage/python/python_environment.hpp"

namespace gpucheck {

struct LoadedVersion {
  ResolvedLibrary library;
  Version version;  // Major and minor.
};

/// These return nullopt if the library is not loaded, or if its version is unknown.
[[nodiscard]] std::optional<LoadedVersion> find_loaded_cudnn(const LoaderModel& process,
                                                             const PythonEnvironment& python);
[[nodiscard]] std::optional<LoadedVersion> find_loaded_nccl(const LoaderModel& process,
                                                            const PythonEnvironment& python);

}  // namespace gpucheck
