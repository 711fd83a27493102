// Follows unconditional import statements across packages, to find which distributions an import needs.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "linkage/python/dependencies.hpp"

namespace gpucheck {

class ImportGraph {
 public:
  /// Reads the source files that importing `entry_modules` always executes.
  ImportGraph(const PythonEnvironment& python, const std::vector<std::string>& entry_modules);

  /// Returns whether a module of the distribution that `dependency` requires is imported.
  [[nodiscard]] bool is_imported(const Dependency& dependency) const;
  /// Returns an imported name, such as "typing_extensions.TypeIs", that its module in `package` does not contain.
  [[nodiscard]] std::optional<std::string> find_undefined_name(const Distribution& package) const;

 private:
  const PythonEnvironment* python_;
  std::set<std::string> imported_names_;  // Modules, and the names in `from module import name`.
};

/// Returns whether sys.path has a module that is named after the distribution `name`, with or without metadata.
[[nodiscard]] bool has_conventional_module(const PythonEnvironment& python, const std::string& name);

}  // namespace gpucheck
