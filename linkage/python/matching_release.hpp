// Selects the releases that match the installed framework, for packages whose wheels are built against one release.
#pragma once

#include <optional>
#include <string>

#include "linkage/python/python_environment.hpp"

namespace gpucheck {

/// Returns a requirement such as "torchvision==0.23.0" for `name` and PyTorch `torch_version`, if the release is known.
[[nodiscard]] std::optional<std::string> find_matching_release(const std::string& name,
                                                               const std::string& torch_version);

/// Returns a command after which `package` and the installed PyTorch match, or nullopt if no wheel is known to match.
/// It replaces `package` if its matching release is known, and otherwise installs the PyTorch that `package` requires.
[[nodiscard]] std::optional<std::string> format_torch_match_command(const PythonEnvironment& python,
                                                                    const Distribution& package);

/// Returns a command that replaces a framework's CPU build. `requirement` names its CUDA build, as "jax[cuda12]" does.
[[nodiscard]] std::string format_cuda_build_command(const PythonEnvironment& python, const std::string& requirement);

}  // namespace gpucheck
