#include "linkage/python/backend_audit.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "linkage/python/backends.hpp"
#include "linkage/python/installer.hpp"
#include "linkage/python/loaded_versions.hpp"
#include "linkage/vendor_versions.hpp"

namespace gpucheck {
namespace {

/// Reports `failure`. `find_problems` recomputes its problems, for the search for a variable change that fixes them.
void report_backend_failure(const PythonJob& job, LoadFailure failure,
                            const std::function<LoadProblems(const PythonJob&)>& find_problems) {
  failure.simulate_load = [&](const LoaderSettings& settings) {
    const PythonEnvironment python{job.auditor.store, job.python.interpreter, settings.variables};
    PackageImporter importer{job.auditor.store, python, settings};
    const PythonJob changed_job{job.auditor, python, importer, ""};
    return changed_job.get_torch_cuda_version() == job.get_torch_cuda_version() && changed_job.get_torch() != nullptr
               ? find_problems(changed_job)
               : failure.problems;
  };
  failure.program = job.python.interpreter;
  failure.python = &job.python;
  failure.check = CheckId{"libraries.backend"};
  job.auditor.load_findings.add_failure(failure);
}

LoadProblems find_outdated_library(const ResolvedLibrary& requester, const std::optional<LoadedVersion>& loaded,
                                   Version compiled_version, const char* product) {
  compiled_version.resize(2);
  if (!loaded || loaded->version >= compiled_version) return {};
  return {{.kind = LoadProblem::Kind::incompatible,
           .library = loaded->library.name,
           .requester = requester,
           .selected = loaded->library,
           .invalid_reason = fmt::format("is {} {}, older than the {} that PyTorch was built for", product,
                                         fmt::join(loaded->version, "."), fmt::join(compiled_version, "."))}};
}

LoadProblems find_outdated_cudnn(const PythonJob& job) {
  const LoaderModel& process = job.get_torch()->process;
  const ResolvedLibrary* torch = process.find_object("libtorch_cuda.so");
  // The wheel's requirement can be newer than the headers that it was compiled with.
  const std::string macros = job.read_package_file("torch", "include/caffe2/core/macros.h");
  if (torch == nullptr) return {};
  return find_outdated_library(*torch, find_loaded_cudnn(process, job.python),
                               find_version_after(macros, "\"CUDNN_VERSION\""), "cuDNN");
}

LoadProblems find_outdated_nccl(const PythonJob& job) {
  const LoaderModel& process = job.get_torch()->process;
  const ResolvedLibrary* torch = process.find_object("libtorch_cuda.so");
  // If libtorch_cuda.so links NCCL statically, a loaded libnccl.so.2 belongs to another library.
  if (torch == nullptr || std::ranges::count(torch->file->elf->needed, "libnccl.so.2") == 0) return {};
  return find_outdated_library(*torch, find_loaded_nccl(process, job.python),
                               read_torch_nccl_version(*torch->file->elf).value_or(Version{}), "NCCL");
}

/// Returns a command that installs the wheel that PyTorch requires, without the packages that overwrote it.
std::string format_vendor_wheel_advice(const PythonJob& job, const ResolvedLibrary& library, std::string_view wheel) {
  const std::string name = fmt::format("{}-cu{}", wheel, job.get_torch_cuda_version() / 1000);
  const std::optional<std::string> requirement = job.find_torch_requirement(name);
  if (!requirement) return fmt::format("upgrade {} to the version that PyTorch was built for", library.file->path);
  std::vector<std::string> other_owners;
  for (const Distribution* owner : job.python.find_owners(library.path)) {
    if (owner->name != name) other_owners.push_back(owner->name);
  }
  return (other_owners.empty() ? "" : format_uninstall_command(job.python, other_owners) + " && ") +
         format_install_command(job.python, {*requirement},
                                {.should_reinstall = true, .should_skip_dependencies = true});
}

}  // namespace

BackendCoverage audit_backend(const PythonJob& job, const PythonPackage& package) {
  const BackendSelector select_backend = find_backend_selector(package.name);
  if (select_backend == nullptr || job.get_torch() == nullptr) return BackendCoverage::partial;
  const std::string& directory = package.paths.front();
  BackendSelection selection = select_backend(job, directory);
  const Severity severity = selection.is_optional ? std::min(Severity::warn, job.get_severity_by_use(package.name))
                                                  : job.get_severity_if_installed(package.name);
  if (selection.finding) {
    selection.finding->check = "libraries.backend";
    selection.finding->severity = severity;
    job.auditor.result.findings.push_back(std::move(*selection.finding));
  } else if (!selection.problems.empty()) {
    report_backend_failure(
        job,
        {.subject = package.name,
         .outcome = selection.outcome,
         .severity = severity,
         .problems = selection.problems,
         .advice = selection.advice},
        [&](const PythonJob& changed_job) { return select_backend(changed_job, directory).problems; });
  } else if (selection.process) {
    job.auditor.record_loaded_process({.subject = package.name,
                                       .process = *selection.process,
                                       .first_package_object = job.get_torch()->process.get_objects().size(),
                                       .severity = std::max(Severity::warn, job.get_severity_by_use(package.name))},
                                      &job.python);
  } else {
    return BackendCoverage::partial;
  }
  return BackendCoverage::all_libraries;
}

bool audit_torch_vendor_libraries(const PythonJob& job, const std::string& label, Severity severity) {
  if (job.get_torch_cuda_version() == 0) return false;
  bool has_finding = false;
  const auto report = [&](LoadProblems (*find_problems)(const PythonJob&), const char* outcome, Severity max_severity,
                          std::string_view wheel) {
    const LoadProblems problems = find_problems(job);
    if (problems.empty()) return;
    has_finding = true;
    report_backend_failure(job,
                           {.subject = label,
                            .outcome = outcome,
                            .severity = std::min(severity, max_severity),
                            .problems = problems,
                            .advice = format_vendor_wheel_advice(job, *problems.front().selected, wheel)},
                           find_problems);
  };
  // torch.backends.cudnn raises an exception for an older minor version.
  constexpr const char* skip_variable = "PYTORCH_SKIP_CUDNN_COMPATIBILITY_CHECK";
  const bool is_check_skipped = job.get_variable(skip_variable) == "1" &&
                                contains(job.read_package_file("torch", "backends/cudnn/__init__.py"), skip_variable);
  report(find_outdated_cudnn, is_check_skipped ? "may fail in cuDNN" : "would reject its cuDNN",
         is_check_skipped ? Severity::warn : Severity::fail, "nvidia-cudnn");
  // PyTorch does not compare NCCL's versions. An NCCL that lacks a function has already failed to load.
  report(find_outdated_nccl, "may use features that its NCCL lacks", Severity::warn, "nvidia-nccl");
  return has_finding;
}

}  // namespace gpucheck
