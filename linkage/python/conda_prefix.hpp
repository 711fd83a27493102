// Reads conda's records of a Python environment, in its conda-meta directory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "linkage/python/python_environment.hpp"

namespace gpucheck {

/// In these functions, `name` is a normalized Python distribution name. conda's name can differ: torch is pytorch.
class CondaPrefix {
 public:
  /// Returns nullopt unless conda created `prefix`.
  [[nodiscard]] static std::optional<CondaPrefix> open(FileTree& files, const std::string& prefix);
  [[nodiscard]] static std::optional<CondaPrefix> open(const PythonEnvironment& python) {
    return open(python.get_files(), python.prefix);
  }

  /// Returns "conda", "mamba", "micromamba" or a path to one of them: the last program that changed the environment.
  [[nodiscard]] std::string get_executable() const;
  /// Returns conda's name for `name`, if conda has ever installed it in this environment.
  [[nodiscard]] std::optional<std::string> find_package_name(const std::string& name) const;
  /// Returns the public channels, other than the default one, that packages were installed from.
  [[nodiscard]] std::vector<std::string> list_channels() const;
  /// Returns whether conda considers `name` installed, even if another installer has removed or replaced it.
  [[nodiscard]] bool has_record(const std::string& name) const { return !find_record(name).empty(); }
  /// Returns whether conda installed `name` without Python metadata, as it does for ninja and cmake.
  [[nodiscard]] bool is_native_package(const std::string& name) const;
  [[nodiscard]] bool is_owner_of(const Distribution& package) const;
  /// Returns whether conda's package for `package` lists `name` as a dependency.
  [[nodiscard]] bool has_dependency(const Distribution& package, const std::string& name) const;

 private:
  CondaPrefix(FileTree& files, const std::string& prefix);
  /// Returns the path of conda-meta/NAME-VERSION-BUILD.json, or an empty string.
  [[nodiscard]] std::string find_record(const std::string& name) const;

  FileTree* files_;
  std::string directory_;
  std::string history_;
};

}  // namespace gpucheck
