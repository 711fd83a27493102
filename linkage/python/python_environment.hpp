// The module search path and installed packages of a Python interpreter, derived from its files without running it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/process.hpp"
#include "linkage/object_store.hpp"

namespace gpucheck {

/// An installed distribution.
struct Distribution {
  std::string name;  // Normalized: "nvidia-nccl-cu12".
  std::string version;
  std::string site;                              // The directory that contains it.
  std::map<std::string, std::string> libraries;  // Maps each shared object's path to its hash and size in RECORD.
  std::pair<time_t, long> installed_at;          // Seconds and nanoseconds.
  std::string metadata_path;                     // The .dist-info or .egg-info.
  std::vector<std::string> requirements;         // As in Requires-Dist.

  [[nodiscard]] std::string get_label() const { return name + " " + version; }
  [[nodiscard]] bool has_cuda_suffix() const { return matches_glob("*-cu*[0-9]*", name); }
};

/// A name that can be imported at the top level.
struct PythonPackage {
  std::string name;
  std::vector<std::string> paths;  // One directory or extension module; several directories for a namespace package.
};

struct PackageFiles {
  std::vector<std::string> libraries;  // Every shared object, whether a module or not.
  std::vector<std::string> unreadable_directories;
};

class PythonEnvironment {
 public:
  /// `interpreter` is the absolute path that the user would run, with its links unresolved.
  PythonEnvironment(ObjectStore& store, std::string interpreter, Environment environment_variables);

  std::string interpreter;
  std::string version;   // "3.11", or "3.13t" without the GIL.
  std::string platform;  // "x86_64-linux-gnu", as in module names. Empty if CUDA does not support the CPU.
  std::string prefix;
  std::string base_prefix;
  std::string user_site;          // Empty if the user site directory is not used.
  std::vector<std::string> path;  // sys.path without the standard library.
  Environment variables;
  bool is_virtual = false;  // It has a pyvenv.cfg.
  bool is_created_by_uv = false;

  [[nodiscard]] FileTree& get_files() const { return *files_; }
  [[nodiscard]] std::optional<PythonPackage> find_package(const std::string& name) const;
  [[nodiscard]] bool has_package(const std::string& name) const { return !expand_glob(name + "/__init__.py").empty(); }
  [[nodiscard]] std::vector<PythonPackage> list_packages() const;
  [[nodiscard]] const PackageFiles& list_package_files(const PythonPackage& package) const;
  /// Returns the files that match `pattern`, such as "nvidia/*/lib/libnccl.so.2", in sys.path order.
  [[nodiscard]] std::vector<std::string> expand_glob(std::string_view pattern) const;
  /// Returns the extension module that this interpreter would import for `stem` ("directory/name"), if any.
  [[nodiscard]] std::optional<std::string> find_extension_module(const std::string& stem) const;
  [[nodiscard]] std::optional<std::string> find_standard_extension(const std::string& name) const;

  /// Reads their metadata on the first call.
  [[nodiscard]] const std::vector<Distribution>& get_distributions() const;
  /// Returns the first distribution in sys.path order with the normalized `name`, or null.
  [[nodiscard]] const Distribution* find_distribution(std::string_view name) const;
  /// Returns the distributions whose RECORD lists `library`. More than one means that they overwrote each other.
  [[nodiscard]] std::vector<const Distribution*> find_owners(const std::string& library) const;
  /// Returns the distribution that installed the current file at `library`, or null.
  [[nodiscard]] const Distribution* find_owner(const std::string& library) const;
  /// Returns `package` and its builds for other CUDA versions, if any of them installed the same files.
  [[nodiscard]] std::vector<const Distribution*> find_conflicting_cuda_builds(const Distribution& package) const;
  /// Returns the distribution whose RECORD lists a library `soname` that is now missing or inaccessible, or null.
  [[nodiscard]] const Distribution* find_missing_file_owner(std::string_view soname) const;
  /// Returns the shared objects in RECORD files that start with `path_prefix` and no longer exist.
  [[nodiscard]] std::vector<std::string> find_deleted_libraries(const std::string& path_prefix) const;
  [[nodiscard]] bool has_standard_library(const std::string& root) const;

 private:
  void add_site_directory(const std::string& directory);
  [[nodiscard]] std::optional<std::string> find_importable_path(const std::string& directory,
                                                                const std::string& name) const;

  FileTree* files_;
  std::vector<std::string> sites_;
  mutable std::map<std::vector<std::string>, PackageFiles> files_by_package_paths_;
  mutable std::optional<std::vector<Distribution>> distributions_;
  mutable std::multimap<std::string, const Distribution*> owners_;
};

/// Returns "typing-extensions" for "Typing_Extensions", as PEP 503 specifies.
[[nodiscard]] std::string normalize_distribution_name(std::string_view name);
/// Matches the file names python, python3, python3.12, python3.13t and so on.
[[nodiscard]] bool is_python_name(std::string_view path);
[[nodiscard]] bool is_library_name(std::string_view name);
/// Returns "directory/name" for "directory/name.cpython-311-x86_64-linux-gnu.so".
[[nodiscard]] std::string get_module_stem(const std::string& path);

}  // namespace gpucheck
