#include "checks/storage/resource_limits.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include "base/process.hpp"
#include "base/text.hpp"

namespace gpucheck {
namespace {

// The default of most distributions, on which most jobs run.
constexpr std::int64_t min_open_files = 1024;
constexpr std::int64_t recommended_limit = 65536;
// An estimate for the threads of CUDA, NCCL and OpenMP, and eight data loader workers with their threads.
constexpr std::int64_t min_tasks_per_rank = 64;

struct LimitPair {
  std::int64_t soft, hard;
};

LimitPair read_limit_pair(int resource) {
  constexpr rlim_t max_value = std::numeric_limits<std::int64_t>::max();
  rlimit limit{};
  ::getrlimit(resource, &limit);
  return {static_cast<std::int64_t>(std::min(limit.rlim_cur, max_value)),
          static_cast<std::int64_t>(std::min(limit.rlim_max, max_value))};
}

// Read when the process starts, because MPI and NCCL can raise the soft limit.
const LimitPair initial_open_file_limit = read_limit_pair(RLIMIT_NOFILE);

std::int64_t get_job_open_file_limit() {
  const char* const saved_limit = std::getenv(job_open_file_limit_variable);
  return parse_number<std::int64_t>(saved_limit != nullptr ? saved_limit : "").value_or(initial_open_file_limit.soft);
}

Finding make_open_file_finding(const ResourceLimits& limits) {
  const std::string fix =
      limits.hard_open_files >= min_open_files
          ? fmt::format("ulimit -Sn {}  # in the job's script, before the launcher",
                        std::min(limits.hard_open_files, recommended_limit))
          : fmt::format(
                "remove the `ulimit -n` that lowers the hard limit, or raise it where the job starts: docker run "
                "--ulimit nofile={0}, LimitNOFILE={0} for slurmd, or nofile in /etc/security/limits.conf\n"
                "or, in a PyTorch script, call torch.multiprocessing.set_sharing_strategy(\"file_system\")",
                recommended_limit);
  return {
      .check = "storage.limits",
      .severity = Severity::warn,
      .cause = Cause::storage,
      .summary = fmt::format("the open file limit (ulimit -n) is {}, too low for a data loader", limits.open_files),
      .evidence = {fmt::format("expected at least {}; the hard limit is {}", min_open_files, limits.hard_open_files),
                   "PyTorch's DataLoader holds a descriptor for each tensor from a worker, and fails with "
                   "\"Too many open files\" or \"received 0 items of ancdata\""},
      .fix = fix};
}

std::string format_task_limit_fix(const ResourceLimits& limits, std::int64_t required_count) {
  const TaskLimit& limit = *limits.tasks;
  const std::int64_t new_limit = std::max(recommended_limit, 2 * limit.max_count);
  if (limit.source == TaskLimitSource::cgroup) {
    return fmt::format(
        "raise the limit where the job starts: docker run --pids-limit {0}, podPidsLimit for the kubelet, or "
        "TasksMax={0} for the systemd unit",
        new_limit);
  }
  if (limit.source != TaskLimitSource::rlimit)
    return fmt::format("sudo sysctl -w {}={}", get_enum_name(limit.source), new_limit);
  if (limits.hard_processes - limit.used_count >= required_count) {
    return fmt::format("ulimit -Su {}  # in the job's script, before the launcher",
                       std::min(limits.hard_processes, new_limit));
  }
  return fmt::format(
      "remove the `ulimit -u` that lowers the hard limit, or raise it where the job starts: docker run --ulimit "
      "nproc={0}, LimitNPROC={0} for slurmd, or nproc in /etc/security/limits.conf",
      new_limit);
}

}  // namespace

std::string format_rlimit_key() {
  const LimitPair processes = read_limit_pair(RLIMIT_NPROC);
  return fmt::format("{} {} {} {} {}", get_job_open_file_limit(), initial_open_file_limit.hard, processes.soft,
                     processes.hard, read_limit_pair(RLIMIT_FSIZE).soft);
}

ResourceLimits read_resource_limits(int host_rank_count) {
  const LimitPair processes = read_limit_pair(RLIMIT_NPROC);
  std::vector<TaskLimit> task_limits = read_task_limits("/");
  // Root is exempt. The user's tasks are counted only if the host has enough tasks to matter.
  if (::getuid() != 0 && processes.soft - count_host_tasks("/") < min_tasks_per_rank * host_rank_count)
    task_limits.push_back({TaskLimitSource::rlimit, processes.soft, count_user_tasks("/", ::getuid())});
  ResourceLimits limits{get_job_open_file_limit(), initial_open_file_limit.hard, processes.hard};
  if (!task_limits.empty()) limits.tasks = std::ranges::min(task_limits, {}, &TaskLimit::get_available_count);
  return limits;
}

Findings evaluate_resource_limits(const ResourceLimits& limits, int host_rank_count) {
  Findings findings;
  if (limits.open_files < min_open_files) findings.push_back(make_open_file_finding(limits));
  const std::int64_t required_count = min_tasks_per_rank * host_rank_count;
  if (!limits.tasks || limits.tasks->get_available_count() >= required_count) return findings;
  const TaskLimit& limit = *limits.tasks;
  findings.push_back(
      {.check = "storage.limits",
       .severity = Severity::warn,
       .cause = Cause::storage,
       .summary = fmt::format("the limit on processes and threads ({}) is {}, too low for a data loader",
                              get_enum_name(limit.source), limit.max_count),
       .evidence = {fmt::format("{} are in use{}; expected at least {} available, which is {} for each rank",
                                limit.used_count, limit.cgroup.empty() ? "" : " in the cgroup " + limit.cgroup,
                                required_count, min_tasks_per_rank)},
       .fix = format_task_limit_fix(limits, required_count)});
  return findings;
}

}  // namespace gpucheck
