#include "checks/storage/storage_probes.hpp"

#include <unistd.h>

#include "checks/libraries/rank_environment.hpp"
#include "checks/storage/storage_helper.hpp"

namespace gpucheck {
namespace {

/// A deleted working directory has no path, but relative paths must still fail as they do in the job.
std::string get_working_directory_path() {
  std::error_code error;
  const fs::path path = fs::current_path(error);
  return error ? "/proc/self/cwd" : path.native();
}

std::uint64_t compute_storage_key(Worker& worker, const Empty&) {
  const Environment environment = get_process_environment();
  // These packages select every cache, without reading the job's environment from disk.
  const JobPackages all_packages{.names = {"hf_xet", "datasets"}};
  const Json key{list_job_directories(worker.settings, all_packages, environment, get_working_directory_path()),
                 worker.settings.libraries.program,
                 find_env_variable(environment, "PYTHONPATH").value_or(""),
                 format_rlimit_key(),
                 read_mount_namespace("/"),
                 ::geteuid()};
  return std::hash<std::string>{}(to_json_text(key));
}

std::vector<TestedDirectory> attach_states(const std::vector<JobDirectory>& directories,
                                           const std::vector<DirectoryState>& states) {
  std::vector<TestedDirectory> tested;
  for (std::size_t index = 0; index < directories.size(); ++index)
    tested.push_back({directories[index], states[index]});
  return tested;
}

InspectionResult inspect_job_directories(Worker& worker, const InspectionRequest& request) {
  const Environment environment = get_process_environment();
  const std::string& program = get_rank_environment(worker).program;
  begin_step("locating the job's caches", TimeoutClass::startup);
  const JobPackages packages = find_job_packages(program, environment);
  const std::vector<JobDirectory> directories =
      list_job_directories(worker.settings, packages, environment, get_working_directory_path());
  auto helper = std::make_unique<StorageHelper>(directories, request.run_id, worker.placement.rank,
                                                get_storage_timeout(worker.settings));
  std::vector<DirectoryState> states = helper->wait_for_inspection();
  if (request.keeps_test_files) {
    worker.get_state<std::unique_ptr<StorageHelper>>() = std::move(helper);
  } else {
    states = helper->remove_test_files();
  }
  return {attach_states(directories, states), packages.program == JobProgram::native};
}

std::unique_ptr<StorageHelper>& get_running_helper(Worker& worker) {
  auto& helper = worker.get_state<std::unique_ptr<StorageHelper>>();
  if (!helper) throw std::runtime_error{"the worker was replaced after it had written its test files"};
  return helper;
}

std::vector<DirectoryState> find_writers_files(Worker& worker, const std::vector<std::set<int>>& writer_ranks) {
  return get_running_helper(worker)->find_test_files(writer_ranks);
}

std::vector<DirectoryState> remove_local_test_files(Worker& worker, const Empty&) {
  const std::unique_ptr<StorageHelper> helper = std::move(get_running_helper(worker));
  return helper->remove_test_files();
}

InspectionResult inspect_alternative_directories(Worker& worker, const InspectionRequest& request) {
  // A slow directory is no alternative, and an unresponsive one has already taken one timeout.
  constexpr Seconds max_timeout{2};
  const std::vector<JobDirectory> directories =
      list_alternative_directories(get_process_environment(), get_working_directory_path());
  StorageHelper helper{directories, request.run_id, worker.placement.rank,
                       std::min(max_timeout, get_storage_timeout(worker.settings))};
  return {attach_states(directories, helper.remove_test_files())};
}

}  // namespace

Seconds get_storage_timeout(const Settings& settings) { return settings.timeout.value_or(Seconds{30}); }

const Probe<Empty, std::uint64_t> storage_key_probe{"storage.key", compute_storage_key};
const Probe<int, ResourceLimits> resource_limits_probe{
    "storage.limits", [](Worker&, const int& host_rank_count) { return read_resource_limits(host_rank_count); }};
const Probe<InspectionRequest, InspectionResult> inspect_directories_probe{"storage.inspect", inspect_job_directories};
const Probe<std::vector<std::set<int>>, std::vector<DirectoryState>> find_test_files_probe{"storage.find-files",
                                                                                           find_writers_files};
const Probe<Empty, std::vector<DirectoryState>> remove_test_files_probe{"storage.remove-files",
                                                                        remove_local_test_files};
const Probe<InspectionRequest, InspectionResult> inspect_alternatives_probe{"storage.alternatives",
                                                                            inspect_alternative_directories};

}  // namespace gpucheck
