// Locates the host's compilers, Python's headers, ninja and the driver library as run-time compilation does.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "linkage/python/python_job.hpp"

namespace gpucheck {

struct ToolchainProblem {
  /// Packages whose problems have the same component share one finding.
  enum class Component { c_compiler, cxx_compiler, python_headers, ninja, libcuda, triton, nvcc, nvcc_host_compiler };

  Component component;
  Cause cause = Cause::library_missing;
  std::string summary;
  std::vector<std::string> evidence;
  std::string fix;
  Severity max_severity = Severity::fail;
};

/// Triton runs CC, or else gcc, or else clang.
[[nodiscard]] std::optional<ToolchainProblem> check_c_compiler(const PythonJob& job);
/// PyTorch runs CXX, or else `default_name`.
[[nodiscard]] std::optional<ToolchainProblem> check_cxx_compiler(const PythonJob& job, const char* default_name);
[[nodiscard]] std::optional<ToolchainProblem> check_python_headers(const PythonJob& job);
[[nodiscard]] std::optional<ToolchainProblem> check_ninja(const PythonJob& job);
/// Checks that Triton can link its launcher to the driver. Returns nullopt if no driver is installed.
[[nodiscard]] std::optional<ToolchainProblem> check_triton_libcuda(const PythonJob& job);

/// Returns the executable that the command `name` runs, which is searched for on PATH unless it contains a slash.
[[nodiscard]] std::optional<std::string> find_job_executable(const PythonJob& job, const std::string& name);
/// Returns the major version of the GCC at `path`, or 0 if it is unknown or another compiler.
[[nodiscard]] int get_gcc_version(FileTree& files, const std::string& path);
/// Returns a command for the system's package manager.
[[nodiscard]] std::string format_system_install_command(FileTree& files, std::string_view debian_packages,
                                                        std::string_view rpm_packages);

}  // namespace gpucheck
