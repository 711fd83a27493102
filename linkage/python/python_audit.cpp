#include "linkage/python/python_audit.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "linkage/python/backend_audit.hpp"
#include "linkage/python/installer.hpp"
#include "linkage/python/matching_release.hpp"
#include "linkage/python/package_conflicts.hpp"
#include "linkage/python/package_import.hpp"
#include "linkage/python/requirement_findings.hpp"
#include "linkage/python/toolchain_audit.hpp"

namespace gpucheck {
namespace {

class PythonAudit {
 public:
  PythonAudit(Auditor& auditor, const Program& program)
      : auditor_{auditor},
        program_{program},
        python_{auditor.store, program.path, auditor.options.variables},
        importer_{auditor.store, python_, auditor.settings} {}

  void run_audit() {
    const LoaderModel& interpreter = importer_.get_interpreter();
    report_problems("python", "would not start", Severity::fail, interpreter.get_startup_problems(),
                    [](PackageImporter& rerun, const PythonEnvironment&) {
                      return rerun.get_interpreter().get_startup_problems();
                    });
    auditor_.count_objects(interpreter);
    if (!interpreter.get_startup_problems().empty()) return;
    if (std::optional<Finding> missing_library_finding = find_missing_standard_library())
      return add_findings({*missing_library_finding});
    for (const std::string& directory : python_.path) {
      const int error = auditor_.store.files.list_directory(directory).error;
      if (error == EACCES || error == ELOOP) auditor_.report_unreadable_path(directory, error, Severity::fail);
    }
    if (program_.target_library.empty()) {
      read_package_libraries();
      audit_frameworks();
      add_findings(audit_toolchain(job_));
    }
    for (const PythonPackage& package : python_.list_packages()) {
      const auto contains_target_library = [this](const std::string& path) {
        return (program_.target_library + "/").starts_with(path + "/");
      };
      if (program_.target_library.empty() || std::ranges::any_of(package.paths, contains_target_library))
        audit_package(package);
    }
    if (!program_.target_library.empty()) return;
    add_findings(find_overwritten_packages(python_, cuda_version_, auditor_.load_findings));
    add_findings(evaluate_requirements(python_, list_job_packages(), unloadable_packages_));
  }

 private:
  using ImportRerun = std::function<LoadProblems(PackageImporter&, const PythonEnvironment&)>;

  void add_findings(Findings findings) { std::ranges::move(findings, std::back_inserter(auditor_.result.findings)); }

  void report_problems(std::string subject, std::string outcome, Severity severity, const LoadProblems& problems,
                       const ImportRerun& rerun_import) {
    const auto simulate_load = [&](const LoaderSettings& settings) {
      const PythonEnvironment python{auditor_.store, program_.path, settings.variables};
      PackageImporter importer{auditor_.store, python, settings};
      return importer.get_interpreter().get_startup_problems().empty()
                 ? rerun_import(importer, python)
                 : importer.get_interpreter().get_startup_problems();
    };
    for (const LoadProblem& problem : problems) {
      if (severity != Severity::note) record_unloadable_library(problem.requester.path);
    }
    auditor_.load_findings.add_failure(
        {std::move(subject), std::move(outcome), severity, problems, simulate_load, program_.path, &python_});
  }

  void read_package_libraries() {
    std::vector<std::string> libraries;
    for (const PythonPackage& package : python_.list_packages())
      std::ranges::copy(python_.list_package_files(package).libraries, std::back_inserter(libraries));
    auditor_.store.read_objects(libraries);
  }

  void record_unloadable_library(const std::string& path) {
    if (const Distribution* package = python_.find_owner(path)) unloadable_packages_.insert(package->name);
  }

  [[nodiscard]] std::vector<JobPackage> list_job_packages() const {
    std::vector<JobPackage> packages;
    const auto add_package = [&](const std::string& module) {
      const std::string name = module.substr(0, module.find('.'));
      packages.push_back({module, get_failure_severity(name, find_framework(name) != nullptr)});
    };
    add_package("jax");
    for (const Framework& framework : get_frameworks()) add_package(framework.package);
    for (const char* module :
         {"torchvision", "torchaudio", "keras", "transformers", "accelerate", "lightning", "deepspeed", "vllm"})
      add_package(module);
    std::ranges::for_each(auditor_.options.modules, add_package);
    return packages;
  }

  [[nodiscard]] std::optional<Finding> find_missing_standard_library() const {
    if (python_.has_standard_library(python_.base_prefix)) return std::nullopt;
    Finding finding{.check = "libraries.missing",
                    .cause = Cause::library_missing,
                    .summary = "python would not start: PYTHONHOME does not contain its standard library",
                    .evidence = {fmt::format("{} has no lib/python{}/encodings", python_.base_prefix, python_.version)},
                    .fix = "unset PYTHONHOME"};
    if (!find_env_variable(auditor_.options.variables, "PYTHONHOME").value_or("").empty()) return finding;

    // Python falls back to its compile-time prefix, which on a cluster may be any directory.
    FileTree& files = auditor_.store.files;
    const std::string interpreter_prefix =
        get_parent_directory(get_parent_directory(files.get_status(program_.path).path));
    if (!files.is_image() || python_.has_standard_library(interpreter_prefix) || python_.has_standard_library("/usr") ||
        python_.has_standard_library("/usr/local")) {
      return std::nullopt;
    }
    finding.summary = "python would not start: the image lacks its standard library";
    finding.fix = "install Python in the image's last stage, or copy its whole prefix";
    return finding;
  }

  [[nodiscard]] bool is_requested_package(const std::string& package) const {
    return std::ranges::any_of(auditor_.options.modules, [&package](const std::string& module) {
      const std::string top_level_name = module.substr(0, module.find('.'));
      return top_level_name == package || (top_level_name == "flash_attn" && package == "flash_attn_2_cuda") ||
             (find_framework(top_level_name) != nullptr && find_framework(top_level_name) == find_framework(package));
    });
  }
  /// Returns the severity of a failure to import `package`.
  [[nodiscard]] Severity get_failure_severity(const std::string& package, bool is_framework) const {
    // The mpi4py wheel installs without an MPI library, and no training framework imports it.
    if (package == "mpi4py" && has_training_framework_ && !auditor_.options.has_mpi_launcher &&
        !is_requested_package(package)) {
      return Severity::note;
    }
    const bool is_assumed_required =
        auditor_.options.modules.empty() && (is_framework || !auditor_.options.is_program_inferred);
    return is_assumed_required || is_requested_package(package) ? Severity::fail : Severity::warn;
  }

  [[nodiscard]] std::string format_framework_label(const Framework& framework,
                                                   const ImportSimulation& simulation) const {
    std::string version = simulation.version;
    for (const Distribution& package : python_.get_distributions()) {
      const bool is_framework_package =
          package.name == framework.package || package.name.starts_with(framework.package + "-c");
      if (version.empty() && is_framework_package) version = package.version;
    }
    return fmt::format("{}{}{}", framework.display_name, version.empty() ? "" : " ", version);
  }

  void audit_frameworks() {
    const bool has_gpu_framework = std::ranges::any_of(get_frameworks(), [this](const Framework& framework) {
      const ImportSimulation* simulation = importer_.get_framework_simulation(framework);
      return simulation != nullptr && simulation->has_cuda && simulation->gpu_problems.empty();
    });
    has_training_framework_ = std::ranges::any_of(get_frameworks(), [this](const Framework& framework) {
      const ImportSimulation* simulation = importer_.get_framework_simulation(framework);
      return framework.is_training_framework() && simulation != nullptr && simulation->problems.empty();
    });
    for (const Framework& framework : get_frameworks()) {
      const ImportSimulation* simulation = importer_.get_framework_simulation(framework);
      if (simulation == nullptr) continue;
      // If another framework uses the GPU, a CPU-only one is assumed to serve data loading or logging.
      const bool is_auxiliary =
          (has_gpu_framework || !auditor_.options.modules.empty()) && !is_requested_package(framework.package);
      audit_framework(framework, *simulation, is_auxiliary ? Severity::note : auditor_.options.no_gpu_severity);
    }
  }

  void audit_framework(const Framework& framework, const ImportSimulation& simulation, Severity no_gpu_severity) {
    const std::string label = format_framework_label(framework, simulation);
    const Severity severity = get_failure_severity(framework.package, true);
    const auto rerun_import = [&](LoadProblems ImportSimulation::*problems) {
      return [&, problems](PackageImporter& importer, const PythonEnvironment&) {
        const ImportSimulation* rerun = importer.get_framework_simulation(framework);
        if (rerun == nullptr || rerun->has_cuda < simulation.has_cuda) return simulation.*problems;
        return rerun->problems.empty() ? rerun->*problems : rerun->problems;
      };
    };
    report_problems(label, "would not load", severity, simulation.problems, rerun_import(&ImportSimulation::problems));
    report_problems(label, "would not use the GPU", no_gpu_severity, simulation.gpu_problems,
                    rerun_import(&ImportSimulation::gpu_problems));
    if (framework.package == "torch" && audit_torch_vendor_libraries(job_, label, severity))
      unloadable_packages_.insert("torch");
    report_problems(label, "may fail at its first use of cuDNN", Severity::warn, simulation.deferred_problems,
                    rerun_import(&ImportSimulation::deferred_problems));
    auditor_.result.stack.push_back(label);
    auditor_.count_objects(simulation.process);
    if (cuda_version_ == 0) cuda_version_ = simulation.cuda_version;
    if (!simulation.problems.empty() || !simulation.gpu_problems.empty())
      unloadable_packages_.insert(framework.package == "jaxlib" ? "jax" : framework.package);
    if (!simulation.problems.empty()) return;

    // Horovod's build only warns if it cannot find a framework, and pip hides the warning.
    if (framework.package == "horovod" && simulation.process.find_matching_object("mpi_lib*") == nullptr) {
      add_findings({{.check = "libraries.missing",
                     .severity = severity,
                     .cause = Cause::library_missing,
                     .summary = fmt::format("{} was not built for any framework that is installed", label),
                     .evidence = {python_.find_package(framework.package)->paths.front() +
                                  " has no mpi_lib module for an installed framework"},
                     .fix = fmt::format("(export HOROVOD_WITH_PYTORCH=1; {})  # or _WITH_TENSORFLOW, _WITH_MXNET",
                                        format_install_command(python_, {"horovod"},
                                                               {.should_reinstall = true,
                                                                .should_skip_dependencies = true,
                                                                .should_build_from_source = true,
                                                                .should_isolate_build = false}))}});
    }
    if (framework.is_training_framework() && !simulation.has_cuda) {
      add_findings({{.check = "libraries.cpu-only",
                     .severity = no_gpu_severity,
                     .cause = Cause::library_mismatch,
                     .summary = fmt::format("{} is a build without CUDA, so it would not use the GPU", label),
                     .evidence = {"it is installed in " + python_.find_package(framework.package)->paths.front()},
                     .fix = format_cuda_build_command(python_, std::string{framework.cuda_pip_requirement})}});
    }

    if (simulation.gpu_problems.empty()) {
      auditor_.record_loaded_process({.subject = label,
                                      .process = simulation.process,
                                      .cuda_version = simulation.cuda_version,
                                      .severity = severity},
                                     &python_);
    }
  }

  void audit_package(const PythonPackage& package) {
    const Framework* package_framework = find_framework(package.name);
    for (const std::string& directory : python_.list_package_files(package).unreadable_directories) {
      const bool is_top_level = std::ranges::count(package.paths, directory) != 0;
      auditor_.report_unreadable_path(directory, auditor_.store.files.list_directory(directory).error,
                                      is_top_level || package_framework != nullptr
                                          ? get_failure_severity(package.name, package_framework != nullptr)
                                          : Severity::warn);
    }
    if (program_.target_library.empty() && audit_backend(job_, package) == BackendCoverage::all_libraries) return;
    const std::optional<PackageImport> import = importer_.import_package(package, program_.target_library);
    if (!import) return;
    auditor_.count_objects(import->process, import->first_package_object);

    // torchao checks the PyTorch version itself and continues without its extensions.
    const bool tolerates_extension_failure = package.name == "torchao" && program_.target_library.empty();
    const Severity severity =
        tolerates_extension_failure ? Severity::note : get_failure_severity(package.name, import->framework != nullptr);
    if (import->framework != nullptr) {
      if (std::optional<Finding> cuda_mismatch = find_cuda_version_mismatch(
              python_, package, *import, *importer_.get_framework_simulation(*import->framework), auditor_.store)) {
        cuda_mismatch->severity = severity;
        for (const std::string& path : python_.list_package_files(package).libraries) record_unloadable_library(path);
        return add_findings({*cuda_mismatch});
      }
    }
    for (const LibraryFailure& failure : import->failures) report_library_failure(package, failure, severity);
    if (import->failures.empty() && (package_framework == nullptr || !program_.target_library.empty())) {
      auditor_.record_loaded_process(
          {.subject = package.name,
           .process = import->process,
           .first_package_object = import->first_package_object,
           .severity = is_requested_package(package.name) || !program_.target_library.empty() ? Severity::fail
                       : import->framework != nullptr                                         ? Severity::warn
                                                                                              : Severity::note},
          &python_);
    }
  }

  /// A framework ships optional modules for libraries that it does not depend on, such as torch._nccl_ep for
  /// libnccl_ep. A missing one is expected, unless an installed package's RECORD lists it.
  [[nodiscard]] bool needs_uninstalled_extra(const PythonPackage& package, const LibraryFailure& failure) const {
    return find_framework(package.name) != nullptr &&
           std::ranges::all_of(failure.problems, [&](const LoadProblem& problem) {
             return problem.kind == LoadProblem::Kind::missing && problem.skipped_candidates.empty() &&
                    python_.find_missing_file_owner(problem.library) == nullptr;
           });
  }

  void report_library_failure(const PythonPackage& package, const LibraryFailure& failure, Severity severity) {
    const auto rerun_import = [&](PackageImporter& importer, const PythonEnvironment& python) {
      const std::optional<PythonPackage> rerun_package = python.find_package(package.name);
      const std::optional<PackageImport> rerun =
          rerun_package ? importer.import_package(*rerun_package, program_.target_library) : std::nullopt;
      if (!rerun) return failure.problems;
      const auto found = std::ranges::find(rerun->failures, get_file_name(failure.path),
                                           [](const auto& element) { return get_file_name(element.path); });
      return found == rerun->failures.end() ? LoadProblems{} : found->problems;
    };
    const std::string subject =
        failure.module.empty() ? fmt::format("{}'s {}", package.name, get_file_name(failure.path)) : failure.module;
    if (failure.is_required || failure.is_framework_mismatch ||
        std::ranges::count(auditor_.options.modules, failure.module) != 0) {
      report_problems(subject, "would not load", severity, failure.problems, rerun_import);
    } else if (!needs_uninstalled_extra(package, failure)) {
      // A corrupt file is never intentional, so it is a warning even in an optional module.
      const bool is_corrupt =
          failure.problems.front().kind == LoadProblem::Kind::corrupt || !auditor_.store.open_object(failure.path).elf;
      report_problems(subject, "is optional, and would not load", is_corrupt ? Severity::warn : Severity::note,
                      failure.problems, rerun_import);
    }
  }

  Auditor& auditor_;
  const Program& program_;
  const PythonEnvironment python_;
  PackageImporter importer_;
  std::set<std::string> unloadable_packages_;  // The distributions that have a load finding.
  PythonJob job_{auditor_, python_, importer_, program_.script};
  int cuda_version_ = 0;
  bool has_training_framework_ = false;  // True if a training framework loads.
};

}  // namespace

void audit_python_environment(Auditor& auditor, const Program& program) {
  auditor.result.interpreters.push_back(program.path);
  if (auditor.is_auditable_file(program.path)) PythonAudit{auditor, program}.run_audit();
}

}  // namespace gpucheck
