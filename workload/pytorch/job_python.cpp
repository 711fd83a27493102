#include "workload/pytorch/job_python.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/usage_error.hpp"
#include "linkage/program.hpp"
#include "linkage/python/import_trial.hpp"
#include "linkage/python/python_environment.hpp"

namespace gpucheck {

const std::map<std::string_view, std::string_view>& get_embedded_modules() {
  static const std::map<std::string_view, std::string_view> modules{
#include "python_modules.inc"
  };
  return modules;
}

std::string find_job_python(const std::string& program) {
  const auto make_error = [](std::string_view reason) {
    return UsageError{
        fmt::format("the pytorch engine requires a Python with PyTorch and transformers, but {}; pass the job's "
                    "interpreter with --program, or run: python -m pip install torch transformers",
                    reason)};
  };
  if (program == "none") throw make_error("--program is none");
  ObjectStore store;
  std::optional<Program> selected;
  try {
    const Environment variables = get_process_environment();
    selected = program.empty() ? find_default_program(store, variables) : resolve_program(store, variables, program);
  } catch (const UsageError& error) {
    throw UsageError{fmt::format("--program: {}", error.what())};
  }
  if (!selected) throw make_error("PATH has no python with PyTorch");
  if (selected->kind != Program::Kind::python)
    throw make_error(fmt::format("{} is not a Python interpreter", to_printable(selected->path)));
  return selected->path;
}

Version find_transformers_version(const std::string& program) {
  std::string interpreter;
  try {
    interpreter = find_job_python(program);
  } catch (const UsageError&) {
    return {};
  }
  ObjectStore store;
  const auto package = PythonEnvironment{store, interpreter, get_process_environment()}.find_package("transformers");
  if (!package) return {};
  const std::string prefix = package->paths.front() + "-";
  const std::vector<std::string> metadata_paths = store.files.expand_glob(prefix + "*.dist-info");
  if (metadata_paths.size() != 1) return {};
  const std::string version = metadata_paths.front().substr(prefix.size());
  return contains(version, "dev") ? Version{} : parse_dotted_version(version);
}

std::optional<std::string> describe_installed_packages(const std::string& interpreter) {
  ObjectStore store;
  const PythonEnvironment python{store, interpreter, get_process_environment()};
  for (const std::string name : {"torch", "transformers"}) {
    const std::optional<PythonPackage> package = python.find_package(name);
    // An editable installation has metadata, but its files are elsewhere, and may be found only by an import hook.
    const std::string metadata_pattern = name + "-*-info";
    const bool is_source_tree =
        package
            ? store.files.expand_glob(join_path(get_parent_directory(package->paths.front()), metadata_pattern)).empty()
            : !python.expand_glob(metadata_pattern).empty();
    if (is_source_tree) return std::nullopt;
  }
  std::string description = fmt::format("{} {}\n", interpreter, python.version);
  // The name of a .dist-info or .egg-info directory has the version. A reinstallation changes its modification time.
  for (const std::string& metadata_path : python.expand_glob("*.*-info")) {
    const timespec& modified = store.files.get_status(metadata_path).stat.st_mtim;
    description += fmt::format("{} {}.{}\n", metadata_path, modified.tv_sec, modified.tv_nsec);
  }
  return description;
}

Command make_module_command(const std::string& interpreter, std::string_view module) {
  Command command{{interpreter, "-B", "-c", std::string{get_embedded_modules().at("bootstrap")}, std::string{module}}};
  remove_launcher_variables(command.environment);
  for (const auto& [name, source] : get_embedded_modules())
    command.environment[fmt::format("_GPUCHECK_MODULE_{}", name)] = source;
  command.environment["HF_HUB_OFFLINE"] = "1";
  return command;
}

}  // namespace gpucheck
