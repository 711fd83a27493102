#include "checks/libraries/vendor_libraries.hpp"

#include "base/files.hpp"
#include "base/text.hpp"
#include "checks/framework/majority.hpp"
#include "checks/framework/probe_failures.hpp"
#include "checks/libraries/rank_environment.hpp"
#include "collectives/nccl_api.hpp"
#include "device/cpu_device.hpp"
#include "device/cublas_api.hpp"
#include "device/driver_api.hpp"
#include "linkage/job_libraries.hpp"
#include "linkage/prefetch.hpp"

namespace gpucheck {
namespace {

struct ProgramLibraries {
  std::optional<std::set<std::string>> paths;
  std::future<void> prefetch;
};

OpenedLibrary try_open_library(std::string_view name,
                               const std::function<std::pair<std::string, std::string>()>& open) {
  begin_step(fmt::format("loading {}", name), TimeoutClass::startup);
  OpenedLibrary library{.name = std::string{name}};
  try {
    std::tie(library.path, library.version) = open();
  } catch (const LibraryError& error) {
    library.error = error.what();
  }
  return library;
}

Findings evaluate_load_errors(const ByRank<OpenedLibraries>& libraries_by_rank, bool skip_driver_errors) {
  Findings findings;
  for (const auto& [rank, libraries] : libraries_by_rank) {
    const bool is_driver_missing = std::ranges::any_of(
        libraries, [](const OpenedLibrary& library) { return library.name == driver_library_name && library.error; });
    for (const OpenedLibrary& library : libraries) {
      const bool is_driver = library.name == driver_library_name;
      if (!library.error || library.is_optional || (is_driver && skip_driver_errors)) continue;
      const ProbeResponse error{.rank = rank,
                                .status = ProbeStatus::error,
                                .step_description = "loading " + library.name,
                                .error_message = *library.error};
      Finding finding = evaluate_probe_failures("libraries.open", std::span{&error, 1}).front();
      if (finding.cause == Cause::unknown) finding.cause = Cause::library_mismatch;
      if (const std::size_t end = library.error->find(": undefined symbol"); end != std::string::npos && !is_driver) {
        finding.summary = fmt::format("the loaded {} is too old, or an incompatible build", library.name);
        finding.fix = fmt::format("remove {} from LD_LIBRARY_PATH, or install a newer {} there",
                                  quote_shell_argument(fs::path{library.error->substr(0, end)}.parent_path().string()),
                                  library.name);
      }
      // A missing driver is reported as the only failure. A single-rank job does not require NCCL.
      if ((is_driver_missing && !is_driver) || (libraries_by_rank.size() == 1 && library.name == "NCCL"))
        finding.severity = Severity::warn;
      findings.push_back(std::move(finding));
    }
  }
  return merge_findings(std::move(findings));
}

Finding make_version_mismatch_finding(const std::string& name, const RanksByValue& ranks_by_value,
                                      const std::map<std::string, std::string>& paths) {
  // NCCL has a private wire protocol, and since 2.23 rejects other versions. The other libraries do not communicate.
  Finding finding{.check = "libraries.versions",
                  .severity = name == "NCCL" ? Severity::fail : Severity::warn,
                  .cause = Cause::library_mismatch,
                  .ranks = get_minority_ranks(ranks_by_value),
                  .summary = fmt::format("the {} version differs from that of the other ranks ({})", name,
                                         get_majority_value(ranks_by_value)),
                  .fix = "install the same version on every host, and pass LD_LIBRARY_PATH to all ranks (mpirun -x)"};
  if (name == driver_library_name) {
    finding.cause = Cause::driver;
    finding.fix =
        "install the same driver on every host, and put the compat directory in LD_LIBRARY_PATH on all hosts or on "
        "none";
  }
  for (const auto& [version, version_ranks] : ranks_by_value) {
    finding.evidence.push_back(
        fmt::format("{}: {} from {}", format_rank_label(version_ranks), version, paths.at(version)));
  }
  return finding;
}

}  // namespace

bool uses_vendor_libraries(std::string_view probe) {
  if (probe.starts_with("libraries.")) return probe == "libraries.open";
  return !starts_with_any(probe, {"launch.", "storage.", "devices.", "env."});
}

void open_program_libraries(Worker& worker) {
  auto& opened = worker.get_state<ProgramLibraries>().paths;
  if (opened || worker.settings.device == DeviceKind::cpu) return;
  const RankEnvironment& environment = get_rank_environment(worker);
  if (!environment.program_error.empty()) throw LibraryError{"--program: " + environment.program_error};
  std::set<std::string> paths;
  if (!environment.program.empty()) {
    const std::vector<std::string> requested_paths =
        find_program_gpu_libraries(environment.program, get_process_environment());
    worker.get_state<ProgramLibraries>().prefetch = prefetch_libraries(requested_paths);
    for (const std::string& path : requested_paths) {
      begin_step("loading " + fs::path{path}.filename().string(), TimeoutClass::startup);
      paths.insert(SharedLibrary{{path}}.get_path());
    }
  }
  opened = std::move(paths);
}

bool is_fallback_library(Worker& worker, const std::string& path) {
  return !get_rank_environment(worker).program.empty() && !worker.get_state<ProgramLibraries>().paths->contains(path);
}

OpenedLibraries open_vendor_libraries(Worker& worker, const Empty&) {
  if (worker.settings.device == DeviceKind::cpu) return {try_open_library("OpenBLAS", open_cpu_blas)};
  OpenedLibraries libraries{
      try_open_library(driver_library_name,
                       [] {
                         return std::pair{get_driver_api().library.get_path(), get_driver_api().format_cuda_version()};
                       }),
      try_open_library("NCCL",
                       [] {
                         return std::pair{get_nccl_api().library.get_path(), get_nccl_api().format_version()};
                       }),
      try_open_library("cuBLAS", [] {
        return std::pair{get_cublas_api().library.get_path(), get_cublas_api().format_version()};
      })};
  for (OpenedLibrary& library : libraries)
    library.loaded_by_program = worker.get_state<ProgramLibraries>().paths->contains(library.path);
  // A program that requires cuBLAS and lacks it has already failed the audit.
  libraries.back().is_optional = !get_rank_environment(worker).program.empty() && is_cublas_missing();
  return libraries;
}

Findings evaluate_vendor_libraries(const ByRank<OpenedLibraries>& libraries_by_rank, bool skip_driver_errors) {
  Findings findings = evaluate_load_errors(libraries_by_rank, skip_driver_errors);
  std::map<std::string, RanksByValue> ranks_by_library;
  std::map<std::string, std::map<std::string, std::string>> paths;
  for (const auto& [rank, libraries] : libraries_by_rank) {
    for (const OpenedLibrary& library : libraries) {
      if (library.error || library.version.empty()) continue;
      ranks_by_library[library.name][library.version].insert(rank);
      paths[library.name].emplace(library.version, library.path);
    }
  }
  for (const auto& [name, ranks_by_value] : ranks_by_library) {
    if (ranks_by_value.size() > 1) findings.push_back(make_version_mismatch_finding(name, ranks_by_value, paths[name]));
  }
  return findings;
}

}  // namespace gpucheck
