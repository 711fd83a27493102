#include "linkage/python/installer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "linkage/cuda_versions.hpp"
#include "linkage/python/conda_prefix.hpp"

namespace gpucheck {
namespace {

using Arguments = std::vector<std::string>;

std::string format_command(Arguments arguments) {
  std::ranges::transform(arguments, arguments.begin(), quote_shell_argument);
  return fmt::to_string(fmt::join(arguments, " "));
}

void append_arguments(Arguments& arguments, const Arguments& added) {
  arguments.insert(arguments.end(), added.begin(), added.end());
}

std::size_t get_name_length(std::string_view requirement) {
  return std::min(requirement.find_first_of("[<>=!~ "), requirement.size());
}

std::string get_requirement_name(std::string_view requirement) {
  return normalize_distribution_name(requirement.substr(0, get_name_length(requirement)));
}

bool has_standard_library_file(const PythonEnvironment& python, const std::string& name) {
  return python.get_files()
      .get_status(join_path(python.base_prefix, fmt::format("lib/python{}/{}", python.version, name)))
      .is_file();
}

/// Returns "uv" if it is on PATH, its path if it is in a default installation directory, or else nullopt.
std::optional<std::string> find_uv(const PythonEnvironment& python) {
  const auto has_uv = [&python](std::string_view directory) {
    return python.get_files().get_status(join_path(directory, "uv")).is_file();
  };
  const std::string search_path = find_env_variable(python.variables, "PATH").value_or("");
  if (std::ranges::any_of(split_text(search_path, ":"), has_uv)) return "uv";
  const std::string home = find_env_variable(python.variables, "HOME").value_or("");
  for (const std::string& directory : {join_path(python.prefix, "bin"), home + "/.local/bin", home + "/.cargo/bin"}) {
    if (has_uv(directory)) return join_path(directory, "uv");
  }
  return std::nullopt;
}

/// The installer of most packages decides. Without packages, the program that created the environment does.
bool is_managed_by_uv(const PythonEnvironment& python) {
  int uv_count = 0;
  int pip_count = 0;
  for (const Distribution& package : python.get_distributions()) {
    const std::string installer = python.get_files().read_text_file(package.metadata_path + "/INSTALLER").value_or("");
    uv_count += static_cast<int>(trim_whitespace(installer) == "uv");
    pip_count += static_cast<int>(trim_whitespace(installer) == "pip");
  }
  return uv_count == pip_count ? python.is_created_by_uv : uv_count > pip_count;
}

/// The command line of pip or `uv pip`, up to its subcommand's own options.
struct PipCommand {
  std::string setup;  // Empty, or commands that install the installer, ending with "&& ".
  Arguments arguments;
  bool is_uv = false;
};

PipCommand make_pip_command(const PythonEnvironment& python, const std::string& subcommand, bool requires_uv) {
  const bool has_pip = python.has_package("pip");
  const std::optional<std::string> uv = find_uv(python);
  const bool prefers_uv = is_managed_by_uv(python);
  PipCommand command{.is_uv = uv ? prefers_uv || requires_uv || !has_pip : requires_uv || (prefers_uv && !has_pip)};
  if (command.is_uv) {
    command.arguments = {uv.value_or("uv")};
    if (!uv && (has_pip || !prefers_uv)) {
      command.setup = format_install_command(python, {"uv"}) + " && ";
      command.arguments = {python.interpreter, "-m", "uv"};
    }
    append_arguments(command.arguments, {"pip", subcommand, "--python", python.interpreter});
  } else {
    // Debian packages ensurepip separately, and disables it outside a virtual environment.
    const bool is_debian_python = python.base_prefix == "/usr" && python.get_files().get_status("/etc/apt").error == 0;
    if (!has_pip && is_debian_python && !python.is_virtual) {
      command.setup = "apt-get install -y python3-pip && ";
    } else if (!has_pip) {
      if (is_debian_python && !has_standard_library_file(python, "ensurepip/__init__.py"))
        command.setup = fmt::format("apt-get install -y python{}-venv && ", python.version);
      command.setup += format_command({python.interpreter, "-m", "ensurepip"}) + " && ";
    }
    command.arguments = {python.interpreter, "-m", "pip", subcommand};
  }
  // PEP 668. An older pip neither enforces it nor has the option.
  const Distribution* pip = python.find_distribution("pip");
  const bool is_enforced = command.is_uv || pip == nullptr || parse_dotted_version(pip->version) >= Version{23, 0, 1};
  if (is_enforced && !python.is_virtual && has_standard_library_file(python, "EXTERNALLY-MANAGED"))
    command.arguments.emplace_back("--break-system-packages");
  return command;
}

/// Returns conda's command line, or nullopt if any of `requirements` belongs to pip or uv.
std::optional<std::string> format_conda_command(const PythonEnvironment& python, const std::string& subcommand,
                                                const Arguments& requirements, const InstallOptions& options) {
  const std::optional<CondaPrefix> conda = CondaPrefix::open(python);
  if (!conda) return std::nullopt;
  Arguments match_specs;
  Arguments recorded_names;
  bool should_reinstall = options.should_reinstall;
  for (const std::string& requirement : requirements) {
    const std::string name = get_requirement_name(requirement);
    const Distribution* installed = python.find_distribution(name);
    const std::optional<std::string> conda_name = conda->find_package_name(name);
    const bool is_conda_package =
        installed != nullptr ? conda->is_owner_of(*installed) : conda_name || !python.has_package("pip");
    if (!is_conda_package || requirement.find_first_of("[@") != std::string::npos) return std::nullopt;
    // If pip removed the package, conda still considers it installed.
    should_reinstall |= installed == nullptr && conda->has_record(name);
    if (conda->has_record(name) || installed != nullptr) recorded_names.push_back(conda_name.value_or(name));
    const std::string specifier = requirement.substr(get_name_length(requirement));
    match_specs.push_back(conda_name.value_or(name) + specifier.substr(0, specifier.find('+')));
    if (!options.conda_build.empty()) match_specs.back() += "[build=" + options.conda_build + "]";
  }
  // --force keeps the packages that depend on a removed one.
  Arguments removal{conda->get_executable(), "remove", "-y", "-p", python.prefix, "--force"};
  append_arguments(removal, recorded_names);
  if (subcommand == "remove") return format_command(removal);

  Arguments arguments{conda->get_executable(), "install", "-y", "-p", python.prefix};
  for (const std::string& channel : conda->list_channels()) append_arguments(arguments, {"-c", channel});
  // micromamba's --force-reinstall fails if the package is not in its cache. conda cannot remove its own dependencies.
  const bool should_remove_first = should_reinstall && !recorded_names.empty() && arguments.front().ends_with("mamba");
  if (should_reinstall && !should_remove_first) arguments.emplace_back("--force-reinstall");
  append_arguments(arguments, match_specs);
  return (should_remove_first ? format_command(removal) + " && " : "") + format_command(arguments);
}

}  // namespace

std::string format_install_command(const PythonEnvironment& python, const std::vector<std::string>& requirements,
                                   const InstallOptions& options) {
  if (!options.should_build_from_source && options.torch_backend.empty()) {
    if (std::optional<std::string> conda = format_conda_command(python, "install", requirements, options))
      return *conda;
  }
  // Only uv can take PyTorch's packages from PyTorch's index and all others from the configured one.
  PipCommand command = make_pip_command(python, "install", !options.torch_backend.empty());
  Arguments& arguments = command.arguments;
  if (!options.torch_backend.empty()) append_arguments(arguments, {"--torch-backend", options.torch_backend});
  if (options.should_reinstall) arguments.emplace_back("--force-reinstall");
  if (options.should_skip_dependencies) arguments.emplace_back("--no-deps");
  if (options.should_build_from_source) arguments.emplace_back("--no-cache-dir");
  if (!options.should_isolate_build) arguments.emplace_back("--no-build-isolation");
  for (const std::string& requirement : requirements) {
    if (options.should_build_from_source)
      append_arguments(arguments, {"--no-binary", get_requirement_name(requirement)});
  }
  append_arguments(arguments, requirements);
  return command.setup + format_command(arguments);
}

std::string format_uninstall_command(const PythonEnvironment& python, const std::vector<std::string>& names) {
  if (std::optional<std::string> conda = format_conda_command(python, "remove", names, {})) return *conda;
  PipCommand command = make_pip_command(python, "uninstall", false);
  if (!command.is_uv) command.arguments.emplace_back("-y");
  append_arguments(command.arguments, names);
  return command.setup + format_command(command.arguments);
}

std::string format_reinstall_command(const PythonEnvironment& python, const Distribution& package) {
  return format_install_command(
      python, {package.name + "==" + package.version},
      {.should_reinstall = true, .should_skip_dependencies = true, .torch_backend = get_torch_backend(package)});
}

std::string get_torch_backend(const Distribution& package) {
  const std::string local_version = package.version.substr(package.version.find('+') + 1);
  const bool is_variant = matches_any_glob(local_version, "cpu cu[0-9][0-9][0-9]");
  return is_variant && package.name.starts_with("torch") ? local_version : "";
}

}  // namespace gpucheck
