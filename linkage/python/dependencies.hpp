// The dependency graph of the installed distributions, from their Requires-Dist fields.
#pragma once

#include <string>
#include <vector>

#include "linkage/python/python_environment.hpp"
#include "linkage/python/requirement.hpp"

namespace gpucheck {

struct Dependency {
  const Distribution* dependent = nullptr;
  Requirement requirement;
  const Distribution* installed = nullptr;  // Null if no distribution has the required name.

  [[nodiscard]] bool is_met() const { return installed != nullptr && requirement.accepts(installed->version); }
};

/// Returns the requirements of `package` whose markers hold without an extra. Skips invalid ones.
[[nodiscard]] std::vector<Dependency> list_dependencies(const PythonEnvironment& python, const Distribution& package);

/// Returns the dependencies of every distribution on sys.path, including those of the extras that any of them requests.
[[nodiscard]] std::vector<Dependency> list_all_dependencies(const PythonEnvironment& python);

/// Returns the elements of `dependencies` that `package` has directly or transitively.
[[nodiscard]] std::vector<const Dependency*> select_transitive_dependencies(const std::vector<Dependency>& dependencies,
                                                                            const Distribution& package);

}  // namespace gpucheck
