#include "linkage/python/dependencies.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/text.hpp"

namespace gpucheck {
namespace {

/// The patch release is known only if Python's headers are installed. Otherwise this returns the lowest and the highest
/// that are possible. The kernel's version is undefined, because the job may run on another host.
std::vector<MarkerVariables> list_marker_environments(const PythonEnvironment& python) {
  const std::string version = python.version.substr(0, python.version.find('t'));
  const std::string header =
      python.get_files()
          .read_text_file(join_path(python.base_prefix, fmt::format("include/python{}/patchlevel.h", python.version)))
          .value_or("");
  std::vector<std::string> full_versions{version + ".0", version + ".999"};
  if (const std::size_t quote = header.find('"' + version + '.'); quote != std::string::npos)
    full_versions = {header.substr(quote + 1, header.find_first_of("\"+", quote + 1) - quote - 1)};
  const std::string machine = python.platform.substr(0, python.platform.find('-'));

  std::vector<MarkerVariables> environments;
  for (const std::string& full_version : full_versions) {
    environments.push_back({{"python_version", version},
                            {"python_full_version", full_version},
                            {"implementation_version", full_version},
                            {"implementation_name", "cpython"},
                            {"platform_python_implementation", "CPython"},
                            {"os_name", "posix"},
                            {"sys_platform", "linux"},
                            {"platform_system", "Linux"},
                            {"platform_machine", machine == "powerpc64le" ? "ppc64le" : machine}});
  }
  return environments;
}

class DependencyReader {
 public:
  explicit DependencyReader(const PythonEnvironment& python)
      : python_{&python}, environments_{list_marker_environments(python)} {}

  std::vector<Dependency> read_dependencies(const Distribution& package, const std::string& extra) {
    std::vector<Dependency> dependencies;
    for (const std::string& text : package.requirements) {
      std::optional<Requirement> requirement = parse_requirement(text);
      if (!requirement || !is_marker_true(requirement->marker, extra)) continue;
      if (!extra.empty() && is_marker_true(requirement->marker, "")) continue;
      const Distribution* installed = python_->find_distribution(requirement->name);
      dependencies.push_back({&package, std::move(*requirement), installed});
    }
    return dependencies;
  }

 private:
  bool is_marker_true(const std::string& marker, const std::string& extra) {
    return marker.empty() || std::ranges::all_of(environments_, [&](MarkerVariables& variables) {
             variables["extra"] = extra;
             return evaluate_marker(marker, variables).value_or(false);
           });
  }

  const PythonEnvironment* python_;
  std::vector<MarkerVariables> environments_;
};

}  // namespace

std::vector<Dependency> list_dependencies(const PythonEnvironment& python, const Distribution& package) {
  return DependencyReader{python}.read_dependencies(package, "");
}

std::vector<Dependency> list_all_dependencies(const PythonEnvironment& python) {
  DependencyReader reader{python};
  std::vector<Dependency> dependencies;
  for (const Distribution& package : python.get_distributions()) {
    if (python.find_distribution(package.name) == &package)
      std::ranges::move(reader.read_dependencies(package, ""), std::back_inserter(dependencies));
  }
  std::set<std::pair<const Distribution*, std::string>> requested_extras;
  for (std::size_t index = 0; index < dependencies.size(); ++index) {
    const Distribution* package = dependencies[index].installed;
    for (const std::string& extra : std::vector{dependencies[index].requirement.extras}) {
      if (package != nullptr && requested_extras.emplace(package, extra).second)
        std::ranges::move(reader.read_dependencies(*package, extra), std::back_inserter(dependencies));
    }
  }
  return dependencies;
}

std::vector<const Dependency*> select_transitive_dependencies(const std::vector<Dependency>& dependencies,
                                                              const Distribution& package) {
  std::vector<const Dependency*> selected;
  std::set<const Distribution*> visited{&package};
  std::vector<const Distribution*> queue{&package};
  for (std::size_t index = 0; index < queue.size(); ++index) {
    for (const Dependency& dependency : dependencies) {
      if (dependency.dependent != queue[index]) continue;
      selected.push_back(&dependency);
      if (visited.insert(dependency.installed).second) queue.push_back(dependency.installed);
    }
  }
  return selected;
}

}  // namespace gpucheck
