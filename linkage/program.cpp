#include "linkage/program.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "base/text.hpp"
#include "base/usage_error.hpp"
#include "linkage/python/frameworks.hpp"

namespace gpucheck {
namespace {

std::optional<std::string> find_python_in_search_path(FileTree& files, const Environment& variables) {
  const std::optional<std::string> python = find_in_search_path(files, variables, "python");
  return python ? python : find_in_search_path(files, variables, "python3");
}

/// Accepts a dangling symlink, which is what a venv contains on a host without its base interpreter.
std::optional<std::string> find_interpreter_in_prefix(FileTree& files, const std::string& prefix,
                                                      const std::string& preferred_name = "") {
  const std::string directory = join_path(prefix, "bin");
  for (const std::string& name : {preferred_name, std::string{"python3"}, std::string{"python"}}) {
    if (std::ranges::binary_search(files.list_directory(directory).entries, name, {}, &DirectoryEntry::name))
      return join_path(directory, name);
  }
  return std::nullopt;
}

/// `path` is PREFIX/lib/python3.11/site-packages or a path below it.
std::optional<std::string> find_site_packages_interpreter(FileTree& files, const std::string& path) {
  const std::size_t site = (path + "/").rfind("/site-packages/");
  if (site == std::string::npos) return std::nullopt;
  const std::string library = path.substr(0, site);
  return find_interpreter_in_prefix(files, get_parent_directory(get_parent_directory(library)),
                                    std::string{get_file_name(library)});
}

/// pyenv's `python` is a shell script that selects a version by PYENV_VERSION, by .python-version in the working
/// directory or an ancestor, or by the version file in pyenv's root.
std::optional<std::string> resolve_pyenv_shim(FileTree& files, const Environment& variables, const std::string& shim) {
  const std::string root = get_parent_directory(get_parent_directory(shim));
  if (get_file_name(get_parent_directory(shim)) != "shims" || !files.get_status(root + "/versions").is_directory())
    return std::nullopt;
  std::optional<std::string> versions = find_env_variable(variables, "PYENV_VERSION");
  for (std::string directory = files.get_status(".").path; !versions && directory != "/";
       directory = get_parent_directory(directory)) {
    versions = files.read_text_file(directory + "/.python-version");
  }
  if (!versions) versions = files.read_text_file(root + "/version");
  const std::string names = versions.value_or("");
  for (const std::string_view version : split_text(names, ": \r\n")) {
    std::string path = fmt::format("{}/versions/{}/bin/{}", root, version, get_file_name(shim));
    if (files.get_status(path).is_file()) return path;
  }
  return std::nullopt;
}

std::string find_script_interpreter(FileTree& files, const Environment& variables, const std::string& path,
                                    std::string_view text) {
  if (std::optional<std::string> resolved_path = resolve_pyenv_shim(files, variables, path)) return *resolved_path;
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  constexpr std::size_t max_shebang_length = 4096;
  const std::string_view first_line = text.substr(0, std::min(text.find('\n'), max_shebang_length));
  for (const std::string_view token :
       first_line.starts_with("#!") ? split_text(first_line.substr(2), " \t\r") : std::vector<std::string_view>{}) {
    if (!is_python_name(token)) continue;
    if (contains(token, "/")) return files.make_absolute(token);
    if (std::optional<std::string> found = find_in_search_path(files, variables, token)) return *found;
  }
  if (std::optional<std::string> python = find_python_in_search_path(files, variables); python && path.ends_with(".py"))
    return *python;
  throw UsageError{fmt::format("{} is {}; specify the executable or the Python interpreter that the job runs",
                               to_printable(path),
                               first_line.starts_with("#!") ? "a script" : "not a program or a library")};
}

bool is_key_library(std::string_view name) {
  return starts_with_any(
             name, {"libmpi.so.", "libmpich.so.", "libcudart.so.", "libcublas.so.", "libcudnn.so.", "libnccl.so."}) &&
         is_library_name(name);
}

}  // namespace

std::optional<std::string> find_in_search_path(FileTree& files, const Environment& variables, std::string_view name) {
  const std::string search_path = find_env_variable(variables, "PATH").value_or("/usr/local/bin:/usr/bin:/bin");
  for (const std::string_view directory : split_text(search_path, ":")) {
    std::string path = files.make_absolute(join_path(directory, name));
    if (files.get_status(path).is_file() && files.get_status(path).has_execute_permission()) return path;
  }
  return std::nullopt;
}

Program resolve_program(ObjectStore& store, const Environment& variables, const std::string& name) {
  FileTree& files = store.files;
  std::string path = files.make_absolute(name);
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  if (!contains(name, "/") && files.get_status(path).error == ENOENT)
    path = find_in_search_path(files, variables, name).value_or(path);
  const bool has_entry = std::ranges::binary_search(files.list_directory(get_parent_directory(path)).entries,
                                                    get_file_name(path), {}, &DirectoryEntry::name);
  if (name.empty() ||
      (!has_entry && (files.get_status(path).error == ENOENT || files.get_status(path).error == ENOTDIR))) {
    throw UsageError{fmt::format("'{}' does not exist{}", to_printable(name), files.is_image() ? " in the image" : "")};
  }
  if (files.get_status(path).is_directory()) {
    std::optional<std::string> python = find_interpreter_in_prefix(files, path);
    if (!python && path.ends_with("/site-packages")) python = find_site_packages_interpreter(files, path);
    if (!python) return {Program::Kind::directory, path, {}};
    path = *python;
  }

  // A script's shebang may refer to a shim, which refers to the interpreter.
  constexpr int max_indirection_count = 3;
  std::string script;
  for (int indirection_count = 0; indirection_count < max_indirection_count; ++indirection_count) {
    const ObjectFile& file = store.open_object(path);
    if (file.bytes.empty() || has_elf_magic(file.bytes) || is_library_name(get_file_name(path))) break;
    if (indirection_count == 0 && !is_python_name(path)) script = path;
    path = find_script_interpreter(files, variables, path, file.bytes);
  }
  if (is_python_name(path) || is_python_name(files.get_status(path).path))
    return {Program::Kind::python, path, {}, script};
  if (const auto python = find_site_packages_interpreter(files, path);
      python && is_library_name(path) && store.open_object(path).elf) {
    return {Program::Kind::python, *python, path};
  }
  return {Program::Kind::native, path, {}};
}

std::optional<Program> find_default_program(ObjectStore& store, const Environment& variables) {
  std::optional<std::string> path = find_python_in_search_path(store.files, variables);
  if (path && !store.open_object(*path).elf) path = resolve_pyenv_shim(store.files, variables, *path);
  if (!path || !store.open_object(*path).elf) return std::nullopt;
  const PythonEnvironment python{store, *path, variables};
  const auto is_installed = [&python](const Framework& framework) { return python.has_package(framework.package); };
  if (std::ranges::none_of(get_frameworks(), is_installed)) return std::nullopt;
  return Program{Program::Kind::python, *path, {}};
}

std::vector<Program> discover_programs(ObjectStore& store, const Environment& variables) {
  constexpr int max_depth = 7;
  // Pseudo file systems, caches, and directories that contain no job programs.
  const std::set<std::string_view> skipped_directories{
      "proc",          "sys",          "dev",         "tmp",    "run",  "var",   "include",
      "doc",           "man",          "locale",      "src",    "pkgs", "stubs", "site-packages",
      "dist-packages", "node_modules", "__pycache__", ".cache", ".git"};
  FileTree& files = store.files;
  std::vector<Program> programs;
  std::set<std::string> seen;
  std::vector<std::pair<std::string, int>> directories{{"/", 0}};
  for (std::size_t next = 0; next < directories.size(); ++next) {
    const auto [directory, depth] = directories[next];
    if (files.get_status(directory).stat.st_dev != files.get_status("/").stat.st_dev) continue;  // A mounted volume.
    if (const std::optional<std::string> python = find_interpreter_in_prefix(files, directory);
        python && store.open_object(*python).invalid_reason.empty()) {
      const std::string prefix = PythonEnvironment{store, *python, variables}.prefix;
      if (seen.insert(files.get_status(prefix).path).second) programs.push_back({Program::Kind::python, *python, {}});
    }
    for (const DirectoryEntry& entry : files.list_directory(directory).entries) {
      const std::string path = join_path(directory, entry.name);
      if (entry.is_directory && depth < max_depth && !skipped_directories.contains(entry.name))
        directories.emplace_back(path, depth + 1);
      if (!entry.is_directory && is_key_library(entry.name) && seen.insert(files.get_status(path).path).second) {
        programs.push_back({Program::Kind::native, path, {}});
      }
    }
  }
  return programs;
}

}  // namespace gpucheck
