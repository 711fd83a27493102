#include "linkage/python/host_toolchain.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.hpp"
#include "linkage/cuda_versions.hpp"
#include "linkage/python/installer.hpp"

namespace gpucheck {
namespace {

using Component = ToolchainProblem::Component;

struct CompilerRule {
  Component component;
  const char* language;
  const char* variable;
  std::vector<std::string> default_names;
  const char* alternative_patterns;  // Compilers that work if `variable` selects them, in order of preference.
  const char* debian_packages;
  const char* rpm_packages;
  bool accepts_arguments = false;  // `variable` can be a command line, such as "ccache g++".
};

bool is_executable_file(FileTree& files, const std::string& path) {
  return files.get_status(path).is_file() && files.get_status(path).has_execute_permission();
}

std::vector<std::string> list_variable_entries(const PythonJob& job, std::string_view name) {
  const std::string value = job.get_variable(name);
  const std::vector<std::string_view> entries = split_text(value, ":");
  return {entries.begin(), entries.end()};
}

std::optional<std::string> find_in_directories(FileTree& files, const std::vector<std::string>& directories,
                                               std::string_view name) {
  for (const std::string& directory : directories) {
    if (files.get_status(join_path(directory, name)).is_file()) return directory;
  }
  return std::nullopt;
}

bool has_header(const PythonJob& job, std::vector<std::string> directories, std::string_view header) {
  for (const char* variable : {"CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"})
    std::ranges::move(list_variable_entries(job, variable), std::back_inserter(directories));
  return find_in_directories(job.auditor.store.files, directories, header).has_value();
}

std::optional<std::string> find_default_compiler(const PythonJob& job, const CompilerRule& rule) {
  for (const std::string& name : rule.default_names) {
    if (std::optional<std::string> path = find_job_executable(job, name)) return path;
  }
  return std::nullopt;
}

std::string format_compiler_fix(const PythonJob& job, const CompilerRule& rule, bool is_variable_set) {
  FileTree& files = job.auditor.store.files;
  if (find_default_compiler(job, rule)) return fmt::format("unset {}", rule.variable);
  std::vector<std::string> directories = list_variable_entries(job, "PATH");
  directories.push_back(job.python.prefix + "/bin");
  for (const std::string_view pattern : split_text(rule.alternative_patterns, " ")) {
    for (const std::string& directory : directories) {
      for (const std::string& path : files.expand_glob(files.make_absolute(join_path(directory, pattern)))) {
        if (is_executable_file(files, path))
          return fmt::format("export {}={}", rule.variable, quote_shell_argument(path));
      }
    }
  }
  return (is_variable_set ? fmt::format("unset {} && ", rule.variable) : "") +
         format_system_install_command(files, rule.debian_packages, rule.rpm_packages);
}

std::optional<ToolchainProblem> check_compiler(const PythonJob& job, const CompilerRule& rule) {
  FileTree& files = job.auditor.store.files;
  const std::optional<std::string> command = find_env_variable(job.auditor.options.variables, rule.variable);
  const std::optional<std::string> compiler =
      command ? find_job_executable(job, rule.accepts_arguments ? command->substr(0, command->find(' ')) : *command)
              : find_default_compiler(job, rule);
  if (!compiler) {
    return ToolchainProblem{
        .component = rule.component,
        .summary = command ? fmt::format("{} is not an executable {} compiler", rule.variable, rule.language)
                           : fmt::format("no {} compiler was found", rule.language),
        .evidence = {command ? fmt::format("{} is {}", rule.variable, quote_shell_argument(*command))
                             : fmt::format("{} is not set, and PATH has no {}", rule.variable,
                                           fmt::join(rule.default_names, " or "))},
        .fix = format_compiler_fix(job, rule, command.has_value())};
  }
  // Debian's gcc only recommends the C library's headers. A compiler elsewhere may have its own sysroot.
  if (!files.get_status(*compiler).path.starts_with("/usr/bin/") || has_header(job, {"/usr/include"}, "stdlib.h"))
    return std::nullopt;
  return ToolchainProblem{.component = Component::c_compiler,
                          .summary = "the C library's headers are missing",
                          .evidence = {*compiler + " needs /usr/include/stdlib.h"},
                          .fix = format_system_install_command(files, "libc6-dev", "glibc-devel")};
}

/// Returns the directories in which Triton looks for the driver: the first of these sources that has any.
std::vector<std::string> list_triton_libcuda_directories(const PythonJob& job, std::string_view source) {
  ObjectStore& store = job.auditor.store;
  if (const std::string directory = job.get_variable("TRITON_LIBCUDA_PATH");
      !directory.empty() && (contains(source, "TRITON_LIBCUDA_PATH") || contains(source, "libcuda_path")))
    return {directory};
  const std::string loader = get_standard_loader_path(store.open_object(job.python.interpreter).elf->machine);
  if (store.open_object(loader).elf) {
    if (const auto cached_path = store.get_loader_configuration(loader).find_cached_path("libcuda.so.1"))
      return {get_parent_directory(*cached_path)};
  }
  std::vector<std::string> directories = list_variable_entries(job, "LD_LIBRARY_PATH");
  std::erase_if(directories, [&](const std::string& directory) {
    return !contains(source, "LD_LIBRARY_PATH") || !find_in_directories(store.files, {directory}, "libcuda.so.1");
  });
  return directories;
}

}  // namespace

std::optional<std::string> find_job_executable(const PythonJob& job, const std::string& name) {
  FileTree& files = job.auditor.store.files;
  if (contains(name, "/")) return is_executable_file(files, name) ? std::optional{name} : std::nullopt;
  // An image's ENV is not stored in its files, and usually activates its environment.
  if (std::string path = join_path(job.python.prefix + "/bin", name);
      files.is_image() && is_executable_file(files, path))
    return path;
  return find_in_search_path(files, job.auditor.options.variables, name);
}

int get_gcc_version(FileTree& files, const std::string& path) {
  const std::string real_path = files.get_status(path).path;
  const std::string_view name = get_file_name(real_path);
  if (matches_glob("*gcc-[0-9]*", name)) return parse_number<int>(name.substr(name.rfind('-') + 1)).value_or(0);
  if (!name.ends_with("gcc")) return 0;
  const std::vector<std::string> directories =
      files.expand_glob(join_path(get_parent_directory(get_parent_directory(real_path)), "lib/gcc/*/[0-9]*"));
  const Version version = directories.size() == 1 ? parse_dotted_version(get_file_name(directories[0])) : Version{};
  return version.empty() ? 0 : version.front();
}

std::string format_system_install_command(FileTree& files, std::string_view debian_packages,
                                          std::string_view rpm_packages) {
  constexpr const char* comment = "  # as root, or in the image";
  if (files.get_status("/usr/bin/apt-get").is_file())
    return fmt::format("apt-get update && apt-get install -y --no-install-recommends {}{}", debian_packages, comment);
  for (const char* manager : {"dnf", "yum"}) {
    if (files.get_status(join_path("/usr/bin", manager)).is_file())
      return fmt::format("{} install -y {}{}", manager, rpm_packages, comment);
  }
  return fmt::format("install this system's equivalent of Debian's {}", debian_packages);
}

std::optional<ToolchainProblem> check_c_compiler(const PythonJob& job) {
  return check_compiler(job, {.component = Component::c_compiler,
                              .language = "C",
                              .variable = "CC",
                              .default_names = {"gcc", "clang"},
                              .alternative_patterns = "gcc gcc-[0-9]* *-conda-linux-gnu-gcc clang-[0-9]* cc",
                              .debian_packages = "gcc libc6-dev",
                              .rpm_packages = "gcc"});
}

std::optional<ToolchainProblem> check_cxx_compiler(const PythonJob& job, const char* default_name) {
  return check_compiler(job, {.component = Component::cxx_compiler,
                              .language = "C++",
                              .variable = "CXX",
                              .default_names = {default_name},
                              .alternative_patterns = "g++ g++-[0-9]* *-conda-linux-gnu-g++ c++",
                              .debian_packages = "g++",
                              .rpm_packages = "gcc-c++",
                              .accepts_arguments = true});
}

std::optional<ToolchainProblem> check_python_headers(const PythonJob& job) {
  FileTree& files = job.auditor.store.files;
  const PythonEnvironment& python = job.python;
  // Python resolves its symlinks to find its prefix, so the `home` of a venv may be in another one.
  const std::string real_prefix = get_parent_directory(get_parent_directory(files.get_status(python.interpreter).path));
  const std::string prefix = python.has_standard_library(real_prefix) ? real_prefix : python.base_prefix;
  const std::string directory = join_path(prefix, "include/python" + python.version);
  // Before Python 3.8, the directory's name ends in the ABI flag "m".
  if (!python.has_standard_library(prefix) || has_header(job, {directory, directory + "m"}, "Python.h"))
    return std::nullopt;
  return ToolchainProblem{
      .component = Component::python_headers,
      .summary = "Python.h is missing",
      .evidence = {fmt::format("the compiler is given {}, which does not contain it", directory)},
      .fix = prefix == "/usr" ? format_system_install_command(files, fmt::format("libpython{}-dev", python.version),
                                                              fmt::format("python{}-devel", python.version))
                              : fmt::format("reinstall the Python in {}, or copy its include directory too", prefix)};
}

std::optional<ToolchainProblem> check_ninja(const PythonJob& job) {
  if (find_job_executable(job, "ninja")) return std::nullopt;
  const std::string directory = join_path(job.python.prefix, "bin");
  const bool is_installed = is_executable_file(job.auditor.store.files, directory + "/ninja");
  std::vector<std::string> commands;
  if (!is_installed) commands.push_back(format_install_command(job.python, {"ninja"}));
  if (std::ranges::count(list_variable_entries(job, "PATH"), directory) == 0 && !job.auditor.store.files.is_image())
    commands.push_back(fmt::format("export PATH={}:$PATH", quote_shell_argument(directory)));
  return ToolchainProblem{.component = Component::ninja,
                          .summary = "ninja is not on PATH",
                          .evidence = {is_installed ? directory + "/ninja exists, but the environment is not activated"
                                                    : "PyTorch runs ninja to build an extension"},
                          .fix = fmt::to_string(fmt::join(commands, " && "))};
}

std::optional<ToolchainProblem> check_triton_libcuda(const PythonJob& job) {
  FileTree& files = job.auditor.store.files;
  const std::optional<ResolvedLibrary> driver = job.importer.get_interpreter().locate_library("libcuda.so.1");
  // The container runtime replaces an image's driver and regenerates its ld.so.cache.
  if (!driver || files.is_image()) return std::nullopt;
  // The second file is that of Triton 2.1 to 2.3, which require the unversioned name in these directories.
  const std::string source =
      job.read_package_file("triton", "backends/nvidia/driver.py") + job.read_package_file("triton", "common/build.py");
  if (!contains(source, "/sbin/ldconfig")) return std::nullopt;
  const bool locates_unversioned_name = contains(source, "\"-lcuda\"");
  const bool links_unversioned_name = locates_unversioned_name || contains(source, "libraries = ['cuda']");

  std::vector<std::string> directories = list_triton_libcuda_directories(job, source);
  const bool is_overridden = directories == std::vector{job.get_variable("TRITON_LIBCUDA_PATH")};
  const bool can_list_cache = is_overridden || is_executable_file(files, "/sbin/ldconfig");
  const bool is_located = can_list_cache && !directories.empty();
  const char* name = links_unversioned_name ? "libcuda.so" : "libcuda.so.1";
  const std::string evidence =
      !can_list_cache ? "Triton runs /sbin/ldconfig, which does not exist"
      : !is_located   ? "neither /etc/ld.so.cache nor LD_LIBRARY_PATH has libcuda.so.1"
                      : fmt::format("Triton passes {} to the linker{}, and it has no {}", format_list(directories),
                                  is_overridden ? " (TRITON_LIBCUDA_PATH)" : "", name);
  if (!locates_unversioned_name || is_overridden) {
    std::ranges::move(list_variable_entries(job, "LIBRARY_PATH"), std::back_inserter(directories));
    for (const std::string& directory : {"/usr/lib/" + job.python.platform, "/usr/local/lib/" + job.python.platform})
      directories.push_back(directory);
    directories.insert(directories.end(), {"/usr/lib64", "/usr/lib", "/usr/local/lib64", "/usr/local/lib"});
  }
  if (is_located && find_in_directories(files, directories, name)) return std::nullopt;

  const std::string driver_directory = get_parent_directory(driver->path);
  return ToolchainProblem{.component = Component::libcuda,
                          .summary = fmt::format("the linker cannot find {}", name),
                          .evidence = {evidence, "the driver is " + driver->path},
                          .fix = find_in_directories(files, {driver_directory}, name)
                                     ? "export TRITON_LIBCUDA_PATH=" + quote_shell_argument(driver_directory)
                                     : fmt::format("mkdir -p ~/libcuda && ln -sf {} ~/libcuda/libcuda.so && "
                                                   "export TRITON_LIBCUDA_PATH=~/libcuda",
                                                   quote_shell_argument(driver->path))};
}

}  // namespace gpucheck
