#include "linkage/python/import_graph.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/text.hpp"
#include "linkage/python/package_metadata.hpp"
#include "linkage/python/python_source.hpp"

namespace gpucheck {
namespace {

std::string get_module_path(const std::string& site, std::string module) {
  std::ranges::replace(module, '.', '/');
  return join_path(site, module);
}

bool is_standard_module(const PythonEnvironment& python, const std::string& name) {
  return std::ranges::any_of(std::array{"lib", "lib64"}, [&](const char* lib) {
    const std::string path = join_path(python.base_prefix, fmt::format("{}/python{}/{}", lib, python.version, name));
    return python.get_files().get_status(path + ".py").is_file() || python.get_files().get_status(path).is_directory();
  });
}

/// Keeps comments that follow code, because their "#" may be in a string literal.
std::string remove_comment_lines(std::string_view source) {
  std::string code;
  for (const std::string_view line : split_text(source, "\n")) {
    if (!trim_whitespace(line).starts_with('#')) code.append("\n").append(line);
  }
  return code;
}

/// Returns whether a module can define names that do not occur in its `source`, as protoc's output does.
bool has_dynamic_names(std::string_view source) {
  return contains(source, "import *") || contains(source, "\ndef __getattr__") || contains(source, "\n__getattr__") ||
         contains(source, "sys.modules[__name__]") || contains(source, "globals()[") ||
         contains(source, "BuildTopDescriptorsAndMessages");
}

/// Returns whether a module can provide submodules that have no file, as six.moves and requests.packages do.
bool has_dynamic_submodules(std::string_view source) {
  return contains(source, "sys.modules") || contains(source, "meta_path") || contains(source, "__path__");
}

/// Returns whether a directory before `site` on sys.path has the top-level module `name`.
bool is_shadowed_module(const PythonEnvironment& python, const std::string& name, const std::string& site) {
  return std::any_of(python.path.begin(), std::ranges::find(python.path, site), [&](const std::string& directory) {
    const std::string path = join_path(directory, name);
    return python.get_files().get_status(path + "/__init__.py").is_file() ||
           python.get_files().get_status(path + ".py").is_file();
  });
}

}  // namespace

ImportGraph::ImportGraph(const PythonEnvironment& python, const std::vector<std::string>& entry_modules)
    : python_{&python} {
  std::map<std::string, std::vector<std::string>> pending_by_package;
  const auto add_name = [&](const std::string& name, const std::string& finished_package) {
    const std::string package = name.substr(0, name.find('.'));
    // Otherwise importlib.metadata would count as an import of its backport, importlib-metadata.
    if (is_standard_module(python, package)) return;
    if (imported_names_.insert(name).second && package != finished_package) pending_by_package[package].push_back(name);
  };
  for (const std::string& module : entry_modules) add_name(module, "");
  while (!pending_by_package.empty()) {
    const auto pending = pending_by_package.extract(pending_by_package.begin());
    const std::optional<PythonPackage> package = python.find_package(pending.key());
    if (!package) continue;
    for (const std::string& name : read_module_source(python.get_files(), *package, pending.mapped()).required_modules)
      add_name(name, package->name);
  }
}

bool ImportGraph::is_imported(const Dependency& dependency) const {
  const std::set<std::string> modules = dependency.installed == nullptr
                                            ? std::set<std::string>{}
                                            : list_recorded_modules(python_->get_files(), *dependency.installed);
  return std::ranges::any_of(imported_names_, [&](const std::string& name) {
    return modules.empty() ? is_conventional_module(name, dependency.requirement.name) : modules.contains(name);
  });
}

std::optional<std::string> ImportGraph::find_undefined_name(const Distribution& package) const {
  FileTree& files = python_->get_files();
  const std::set<std::string> modules = list_recorded_modules(files, package);
  for (const std::string& name : imported_names_) {
    const std::size_t dot = name.rfind('.');
    if (dot == std::string::npos || !modules.contains(name.substr(0, dot)) || modules.contains(name) ||
        files.get_status(get_module_path(package.site, name)).is_directory() ||
        files.get_status(get_module_path(package.site, name) + ".py").is_file() ||
        is_shadowed_module(*python_, name.substr(0, name.find('.')), package.site)) {
      continue;
    }
    const std::string path = get_module_path(package.site, name.substr(0, dot));
    const std::optional<std::string> source =
        files.read_text_file(path + (files.get_status(path).is_directory() ? "/__init__.py" : ".py"));
    if (!source) continue;
    const std::string code = remove_comment_lines(*source);
    // In `from a.b import c`, b must be a module: an attribute of a does not satisfy it. For a deeper name, any
    // enclosing package could have registered the module.
    const auto child = imported_names_.lower_bound(name + ".");
    const bool is_module = child != imported_names_.end() && child->starts_with(name + ".");
    if (is_module && !has_dynamic_submodules(code) && name.find('.') == dot) return name;
    if (!contains_identifier(code, name.substr(dot + 1)) && !has_dynamic_names(code)) return name;
  }
  return std::nullopt;
}

bool has_conventional_module(const PythonEnvironment& python, const std::string& name) {
  FileTree& files = python.get_files();
  for (const std::string& directory : python.path) {
    // protobuf is in a namespace package.
    for (const std::string prefix : {"", "google."}) {
      for (const DirectoryEntry& entry : files.list_directory(get_module_path(directory, prefix)).entries) {
        const std::string module = prefix + entry.name.substr(0, entry.name.find('.'));
        if (!is_conventional_module(module, name)) continue;
        // An uninstall can leave an empty directory.
        const std::string path = get_module_path(directory, module);
        if (files.get_status(path + "/__init__.py").is_file() || files.get_status(path + ".py").is_file() ||
            python.find_extension_module(path)) {
          return true;
        }
      }
    }
  }
  return false;
}

}  // namespace gpucheck
