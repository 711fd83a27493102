// Builds shell commands for the installer that manages a Python environment: pip, uv or conda.
#pragma once

#include <string>
#include <vector>

#include "linkage/python/python_environment.hpp"

namespace gpucheck {

struct InstallOptions {
  bool should_reinstall = false;
  bool should_skip_dependencies = false;
  /// Compiles the packages, bypassing wheels and the cache. conda cannot, so this selects pip or uv.
  bool should_build_from_source = false;
  bool should_isolate_build = true;  // False compiles against the installed packages.
  std::string torch_backend;         // "cu126" selects that variant in PyTorch's own index.
  std::string conda_build;           // A glob for conda's build string, such as "*cuda*".
};

/// `requirements` are unquoted, such as "ninja" or "torch==2.8.0". The result is a command list joined by `&&`.
[[nodiscard]] std::string format_install_command(const PythonEnvironment& python,
                                                 const std::vector<std::string>& requirements,
                                                 const InstallOptions& options = {});
[[nodiscard]] std::string format_uninstall_command(const PythonEnvironment& python,
                                                   const std::vector<std::string>& names);
/// Returns a command that restores the files of `package`, and changes no other package.
[[nodiscard]] std::string format_reinstall_command(const PythonEnvironment& python, const Distribution& package);

/// Returns "cu126" for version 2.8.0+cu126 of a package from PyTorch's index, and otherwise an empty string.
[[nodiscard]] std::string get_torch_backend(const Distribution& package);

}  // namespace gpucheck
