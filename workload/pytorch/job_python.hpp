// Finds the job's Python interpreter, and makes the commands that run gpucheck's embedded modules in it.
#pragma once

#include <map>

#include "base/child_process.hpp"
#include "linkage/cuda_versions.hpp"

namespace gpucheck {

/// Returns the source of each workload/pytorch/NAME.py by NAME.
[[nodiscard]] const std::map<std::string_view, std::string_view>& get_embedded_modules();

/// Returns the interpreter that `program`, the value of --program, selects. Throws UsageError if there is none.
[[nodiscard]] std::string find_job_python(const std::string& program);

/// Returns the release of transformers that the interpreter of `program` imports, without running Python. Returns an
/// empty version if it is unknown, as for a source tree or a development version.
[[nodiscard]] Version find_transformers_version(const std::string& program);

/// Returns text that changes when a package of `interpreter` is installed or removed, without running Python. Returns
/// nullopt if PyTorch or transformers is imported from a source tree, which can change at any time.
[[nodiscard]] std::optional<std::string> describe_installed_packages(const std::string& interpreter);

/// Returns a command that runs the embedded `module` as `__main__`; append its arguments. It imports nothing from the
/// working directory, and has no access to the Hugging Face Hub. Run it as a ChildProcess: its process group is then
/// killed when this process exits, even by SIGKILL. Wait for its exit, because its output pipe stays open after that.
[[nodiscard]] Command make_module_command(const std::string& interpreter, std::string_view module);

}  // namespace gpucheck
