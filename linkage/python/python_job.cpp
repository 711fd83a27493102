#include "linkage/python/python_job.hpp"

#include <algorithm>

#include "linkage/python/dependencies.hpp"

namespace gpucheck {

PythonJob::PythonJob(Auditor& job_auditor, const PythonEnvironment& environment, PackageImporter& package_importer,
                     const std::string& script)
    : auditor{job_auditor},
      python{environment},
      importer{package_importer},
      has_script_{!script.empty()},
      source_{has_script_ ? read_job_source(auditor.store.files, script) : JobSource{}} {}

const ImportSimulation* PythonJob::get_torch() const {
  const ImportSimulation* torch = importer.get_framework_simulation(*find_framework("torch"));
  return torch != nullptr && torch->problems.empty() ? torch : nullptr;
}

int PythonJob::get_torch_cuda_version() const {
  return get_torch() == nullptr || runs_on_cpu() ? 0 : get_torch()->cuda_version;
}

std::string PythonJob::get_variable(std::string_view name) const {
  return find_env_variable(python.variables, name).value_or("");
}

std::string PythonJob::find_package_file(const std::string& package, std::string_view relative_path) const {
  const std::optional<PythonPackage> found = python.find_package(package);
  const std::string path = found ? join_path(found->paths.front(), relative_path) : "";
  return found && auditor.store.files.get_status(path).error == 0 ? path : "";
}

std::string PythonJob::read_package_file(const std::string& package, std::string_view relative_path) const {
  const std::string path = find_package_file(package, relative_path);
  return path.empty() ? "" : auditor.store.files.read_text_file(path).value_or("");
}

std::optional<std::string> PythonJob::find_torch_requirement(const std::string& name) const {
  const Distribution* torch = python.find_distribution("torch");
  if (torch == nullptr) return std::nullopt;
  for (const Dependency& dependency : list_dependencies(python, *torch)) {
    if (dependency.requirement.name == name) return dependency.requirement.format();
  }
  return std::nullopt;
}

bool PythonJob::is_imported_by_option(std::string_view module) const {
  return std::ranges::any_of(auditor.options.modules, [module](const std::string& imported) {
    return (imported + ".").starts_with(std::string{module} + ".");
  });
}

Severity PythonJob::get_severity_by_use(std::string_view module) const {
  if (is_imported_by_option(module) || source_.get_use(module) == ModuleUse::certain) return Severity::fail;
  return source_.get_use(module) == ModuleUse::conditional ? Severity::warn : Severity::note;
}

Severity PythonJob::get_severity_if_installed(std::string_view package) const {
  const bool is_environment_audit =
      auditor.options.modules.empty() && !has_script_ && !auditor.options.is_program_inferred;
  return is_environment_audit ? Severity::fail : std::max(Severity::warn, get_severity_by_use(package));
}

bool PythonJob::may_compile_cuda_sources() const {
  return source_.has_cuda_sources || source_.get_use("torch.utils.cpp_extension") == ModuleUse::none;
}

}  // namespace gpucheck
