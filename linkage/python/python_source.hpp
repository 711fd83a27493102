// Parses the import statements of Python source, to distinguish a package's required modules from optional ones.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "linkage/python/python_environment.hpp"

namespace gpucheck {

/// Returns each statement as one line with its indentation, without comments, string literals and brackets.
[[nodiscard]] std::vector<std::string> split_logical_lines(std::string_view source);

struct ImportStatement {
  std::string module;  // Dotted name. "from a import b" yields both "a" and "a.b", because b may be a module.
  bool is_unconditional = false;  // The statement runs whenever the file does, and its exception is not caught.
};

/// `package` is the dotted name that "from . import" refers to.
[[nodiscard]] std::vector<ImportStatement> parse_imports(std::string_view source, std::string_view package);

/// Information from the source files that `import package` always executes.
struct PackageSource {
  std::set<std::string> required_modules;    // Modules that are imported unconditionally.
  std::set<std::string> referenced_modules;  // Also includes modules imported under `if`, `try` or `def`.
  bool opens_libraries = false;  // The source uses ctypes or similar, which can compensate for a missing RPATH.
  std::string loading_code;      // The text of the files that call PyTorch's load_library.
};

[[nodiscard]] PackageSource read_package_source(FileTree& files, const PythonPackage& package);
/// Starts at `entry_modules`, which are dotted names in `package`.
[[nodiscard]] PackageSource read_module_source(FileTree& files, const PythonPackage& package,
                                               std::vector<std::string> entry_modules);

/// Returns whether `name` occurs in `source` other than as a part of a longer identifier.
[[nodiscard]] bool contains_identifier(std::string_view source, std::string_view name);

}  // namespace gpucheck
