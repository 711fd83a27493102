// The limits on the number of tasks. Linux counts each process and each thread as one task.
#pragma once

#include <sys/types.h>

#include <vector>

#include "base/files.hpp"
#include "base/json.hpp"
#include "base/named_enum.hpp"

namespace gpucheck {

enum class TaskLimitSource { rlimit, cgroup, threads_max, pid_max };
GPUCHECK_ENUM_NAMES(TaskLimitSource, "ulimit -u", "pids.max", "kernel.threads-max", "kernel.pid_max")

struct TaskLimit {
  TaskLimitSource source = TaskLimitSource::rlimit;
  std::int64_t max_count = 0;
  std::int64_t used_count = 0;
  std::string cgroup;

  [[nodiscard]] std::int64_t get_available_count() const { return std::max<std::int64_t>(0, max_count - used_count); }
};
GPUCHECK_JSON(TaskLimit, source, max_count, used_count, cgroup)

/// Returns the limits of the kernel and of each enclosing cgroup that sets one.
[[nodiscard]] std::vector<TaskLimit> read_task_limits(const fs::path& root);
[[nodiscard]] std::int64_t count_host_tasks(const fs::path& root);
/// Returns the number of visible tasks with the real `user_id`, to which RLIMIT_NPROC applies. It scans /proc.
[[nodiscard]] std::int64_t count_user_tasks(const fs::path& root, uid_t user_id);

}  // namespace gpucheck
