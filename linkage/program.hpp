// Resolves the user's target: an executable, a script, a shared library, a Python environment or a directory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/process.hpp"
#include "linkage/object_store.hpp"

namespace gpucheck {

struct Program {
  enum class Kind { native, python, directory };

  Kind kind = Kind::native;
  std::string path;            // Absolute. For Python, the interpreter.
  std::string target_library;  // For Python: the shared object of a package, if the user specified one.
  std::string script;          // For Python: the script, if the user specified one.
};

/// Returns the first executable file `name` in the directories of PATH.
[[nodiscard]] std::optional<std::string> find_in_search_path(FileTree& files, const Environment& variables,
                                                             std::string_view name);

/// A `name` without a slash is looked up in the working directory, then on PATH. A corrupt or unreadable file resolves
/// to a native program, whose audit reports it. Throws UsageError if `name` does not exist or is not a program.
[[nodiscard]] Program resolve_program(ObjectStore& store, const Environment& variables, const std::string& name);

/// Returns the `python` on PATH if it has a known framework installed.
[[nodiscard]] std::optional<Program> find_default_program(ObjectStore& store, const Environment& variables);

/// Returns the Python interpreters, MPI libraries and CUDA libraries in the file tree of `store`.
[[nodiscard]] std::vector<Program> discover_programs(ObjectStore& store, const Environment& variables);

}  // namespace gpucheck
