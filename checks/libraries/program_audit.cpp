#include "checks/libraries/program_audit.hpp"

#include "base/text.hpp"
#include "checks/devices/driver_state.hpp"
#include "checks/framework/majority.hpp"
#include "linkage/python/import_trial.hpp"
#include "linkage/python/python_environment.hpp"

namespace gpucheck {
namespace {

struct AuditRequest {
  GpuTarget target;
  bool has_mpi_launcher = false;
};
GPUCHECK_JSON(AuditRequest, target, has_mpi_launcher)

/// An AuditResult whose JSON also carries the subjects of its findings.
struct AuditResponse {
  AuditResult result;
};

void to_json(Json& json, const AuditResponse& response) {
  json = response.result;
  for (const Finding& finding : response.result.findings) json["subjects"].push_back(finding.subject);
}

void from_json(const Json& json, AuditResponse& response) {
  json.get_to(response.result);
  std::vector<FindingSubject> subjects;
  read_member(json, "subjects", subjects);
  for (std::size_t index = 0; index < subjects.size(); ++index)
    response.result.findings.at(index).subject = std::move(subjects[index]);
}

AuditResponse audit_local_program(Worker& worker, const AuditRequest& request) {
  const LibrarySettings& settings = worker.settings.libraries;
  const bool uses_gpu = worker.settings.device == DeviceKind::cuda;
  // The audit also reads the source of a script, which the rank's environment has resolved to its interpreter.
  const std::string& program = settings.program.empty() || is_library_name(settings.program)
                                   ? get_rank_environment(worker).program
                                   : settings.program;
  begin_step("reading the job's libraries", TimeoutClass::startup);
  // The devices stage diagnoses a missing driver.
  return {audit_programs({program}, {.variables = get_process_environment(),
                                     .driver_is_injected = uses_gpu,
                                     .target = request.target,
                                     .no_gpu_severity = uses_gpu ? Severity::fail : Severity::note,
                                     .modules = settings.modules,
                                     .is_program_inferred = settings.program.empty(),
                                     .has_mpi_launcher = request.has_mpi_launcher})};
}

ImportResult import_local_modules(Worker& worker, const Empty&) {
  ImportTestConfig import_test{get_rank_environment(worker).program, worker.settings.libraries.modules,
                               get_process_environment(), "cpu"};
  import_test.timeout = worker.settings.timeout.value_or(import_test.timeout);
  if (worker.settings.device == DeviceKind::cuda) {
    try {
      import_test.variables["CUDA_VISIBLE_DEVICES"] = worker.get_gpu_info().uuid;
      import_test.device = "gpu";
    } catch (const std::runtime_error&) {
      import_test.device = "none";  // The devices stage diagnoses a missing GPU.
    }
  }
  return run_import_test(import_test);
}

/// Omits visible GPUs of other models, such as a display GPU, because the program needs no code for them.
GpuTarget read_local_gpu_target(Worker& worker, const Empty&) {
  static_cast<void>(worker.get_visible_gpu_count());  // Waits for the thread that initializes the driver.
  GpuTarget target = query_visible_gpu_target();
  if (target.gpus.size() > 1) {
    std::erase_if(target.gpus, [&](const TargetGpu& gpu) { return gpu.name != worker.get_gpu_info().name; });
  }
  return target;
}

const Probe present_gpus_probe{"libraries.gpus", read_local_gpu_target};
const Probe audit_probe{"libraries.audit", audit_local_program};
const Probe import_probe{"libraries.import", import_local_modules};

/// Groups the ranks that would load the same files: same host, same program and same search paths.
std::vector<RankSet> group_by_environment(const ByRank<RankEnvironment>& environments, const JobInfo& job_info) {
  std::map<std::tuple<std::string, std::string, Environment>, RankSet> ranks_by_environment;
  for (const auto& [rank, rank_environment] : environments) {
    Environment paths = rank_environment.variables;
    std::erase_if(
        paths, [](const auto& entry) { return !entry.first.starts_with("LD_") && !entry.first.starts_with("PYTHON"); });
    if (!rank_environment.program.empty())
      ranks_by_environment[{job_info.rank_infos.at(rank).host, rank_environment.program, paths}].insert(rank);
  }
  std::vector<RankSet> groups;
  groups.reserve(ranks_by_environment.size());
  for (auto& [environment, group_ranks] : ranks_by_environment) groups.push_back(std::move(group_ranks));
  std::ranges::sort(groups);
  return groups;
}

/// Returns the union of the GPUs of `group`, because a scheduler may make only one GPU visible to each rank.
GpuTarget merge_gpu_targets(const RankSet& group, const ByRank<GpuTarget>& targets_by_rank) {
  GpuTarget merged;
  for (const int rank : group) {
    const auto found = targets_by_rank.find(rank);
    if (found == targets_by_rank.end()) continue;
    if (merged.drivers.empty()) merged.drivers = found->second.drivers;
    std::ranges::copy_if(found->second.gpus, std::back_inserter(merged.gpus),
                         [&merged](const TargetGpu& gpu) { return std::ranges::count(merged.gpus, gpu) == 0; });
  }
  return merged;
}

/// Returns the ranks of `group` with the finding's GPU model, or all of them if none has it.
RankSet find_affected_ranks(const Finding& finding, const RankSet& group, const ByRank<GpuTarget>& targets_by_rank) {
  const auto is_affected_model = [&](const TargetGpu& gpu) { return gpu.name == finding.subject.gpu_model; };
  RankSet affected_ranks;
  for (const int rank : group) {
    if (targets_by_rank.contains(rank) && std::ranges::any_of(targets_by_rank.at(rank).gpus, is_affected_model))
      affected_ranks.insert(rank);
  }
  return affected_ranks.empty() ? group : affected_ranks;
}

Findings evaluate_missing_program(const ByRank<RankEnvironment>& environments) {
  const auto reference_rank =
      std::ranges::find_if(environments, [](const auto& rank) { return !rank.second.program.empty(); });
  Findings findings;
  for (const auto& [rank, environment] : environments) {
    if (reference_rank == environments.end() || !environment.program.empty()) continue;
    const bool was_specified = !environment.program_error.empty();
    findings.push_back(
        {.check = "libraries.program",
         .severity = was_specified ? Severity::fail : Severity::warn,
         .cause = Cause::library_missing,
         .ranks = {rank},
         .confirmed = was_specified,
         .summary = was_specified ? environment.program_error : "the python on PATH has no framework installed",
         .evidence = {fmt::format("rank {} has {}", reference_rank->first, reference_rank->second.program)},
         .fix = was_specified ? "install it on these hosts, or mount the file system that contains it"
                              : fmt::format("pass PATH to every rank (mpirun -x PATH), or specify --program {}",
                                            quote_shell_argument(reference_rank->second.program))});
  }
  return findings;
}

}  // namespace

std::vector<HostAudit> audit_program(StageContext& stage, const ByRank<RankEnvironment>& environments) {
  stage.add_findings(evaluate_missing_program(environments));
  const std::vector<RankSet> groups = group_by_environment(environments, stage.executor.get_job_info());
  if (groups.empty()) return {};
  // The devices stage reports a driver that hangs or crashes.
  const ByRank<GpuTarget> gpus = stage.settings.device == DeviceKind::cuda
                                     ? present_gpus_probe.run_on_all_ranks(stage.executor).results
                                     : ByRank<GpuTarget>{};
  std::vector<ProbeGroup> audit_groups;
  audit_groups.reserve(groups.size());
  const bool has_mpi_launcher = stage.executor.get_job_info().mpi_use == MpiUse::required;
  for (const RankSet& group : groups) {
    audit_groups.push_back({{*group.begin()}, AuditRequest{merge_gpu_targets(group, gpus), has_mpi_launcher}});
  }
  ByRank<AuditResponse> results =
      stage.collect_results("libraries.audit", audit_probe.run_on_groups(stage.executor, audit_groups));

  // If the variables differ between ranks, a failure may be caused by the launch and not by the host.
  const bool has_same_variables = evaluate_variables(environments, LauncherKind::none).empty();
  std::vector<HostAudit> audits;
  for (const RankSet& group : groups) {
    const auto found = results.find(*group.begin());
    if (found == results.end()) continue;
    for (Finding& finding : found->second.result.findings) {
      finding.ranks = find_affected_ranks(finding, group, gpus);
      finding.confirmed = has_same_variables && finding.severity == Severity::fail;
    }
    stage.add_findings(found->second.result.findings);
    audits.push_back({group, std::move(found->second.result)});
  }
  return audits;
}

void test_program_imports(StageContext& stage, const std::vector<HostAudit>& audits) {
  if (audits.empty() || audits.front().result.interpreters.empty()) {
    throw UsageError{"--import needs the job's Python interpreter; specify it with --program"};
  }
  RankSet importing_ranks;
  for (const HostAudit& audit : audits) importing_ranks.insert(*audit.ranks.begin());
  ByRank<ImportResult> results = stage.collect_results(
      "libraries.import", import_probe.run_on_groups(stage.executor, {{importing_ranks, Empty{}}}));
  for (const HostAudit& audit : audits) {
    if (std::optional<Finding>& failure = results[*audit.ranks.begin()].failure) {
      failure->ranks = audit.ranks;
      stage.add_findings({*failure});
    }
  }
  if (!stage.has_failed())
    stage.result.lines.push_back(fmt::format("ran {}", fmt::join(results.begin()->second.steps, ", ")));
}

Findings evaluate_host_differences(const std::vector<HostAudit>& audits) {
  std::map<std::string, RanksByValue> ranks_by_library;
  for (const HostAudit& audit : audits) {
    for (const KeyFile& file : audit.result.key_files) ranks_by_library[file.name];
  }
  for (const HostAudit& audit : audits) {
    for (auto& [name, ranks_by_value] : ranks_by_library) {
      const auto file = std::ranges::find(audit.result.key_files, name, &KeyFile::name);
      // Copies at different paths are considered equal if their version and size match.
      const std::string value = file == audit.result.key_files.end()
                                    ? "not loaded"
                                    : std::string{trim_whitespace(fmt::format("{} ({} bytes)", file->version,
                                                                              format_integer(file->size_bytes)))};
      ranks_by_value[value].insert(audit.ranks.begin(), audit.ranks.end());
    }
  }
  for (const HostAudit& audit : audits) {
    ranks_by_library["the stack"][fmt::to_string(fmt::join(audit.result.stack, ", "))].insert(audit.ranks.begin(),
                                                                                              audit.ranks.end());
  }

  Finding finding{.check = "libraries.hosts",
                  .severity = Severity::warn,
                  .cause = Cause::library_mismatch,
                  .summary = "the job would load different files here than on most ranks",
                  .fix = "install the same versions on every host, or run from one shared environment or image"};
  constexpr std::size_t max_line_count = 6;
  for (const auto& [name, ranks_by_value] : ranks_by_library) {
    if (ranks_by_value.size() == 1) continue;
    finding.ranks.merge(get_minority_ranks(ranks_by_value));
    if (finding.evidence.size() < max_line_count)
      finding.evidence.push_back(fmt::format("{}: {}", name, format_ranks_by_value(ranks_by_value)));
  }
  return finding.ranks.empty() ? Findings{} : Findings{finding};
}

}  // namespace gpucheck
