// The limits on open files, processes and threads, which data loaders reach first.
#pragma once

#include "diagnosis/finding.hpp"
#include "system/task_limits.hpp"

namespace gpucheck {

/// A supervisor that raises its soft RLIMIT_NOFILE stores the job's value in this variable, for its workers.
inline constexpr const char* job_open_file_limit_variable = "GPUCHECK_INTERNAL_OPEN_FILE_LIMIT";

struct ResourceLimits {
  std::int64_t open_files = 0;
  std::int64_t hard_open_files = 0;
  std::int64_t hard_processes = 0;
  std::optional<TaskLimit> tasks;  // The limit with the fewest available tasks.
};
GPUCHECK_JSON(ResourceLimits, open_files, hard_open_files, hard_processes, tasks)

/// Returns the rlimits that the launcher gave this rank, as text that is equal for equal limits.
[[nodiscard]] std::string format_rlimit_key();
[[nodiscard]] ResourceLimits read_resource_limits(int host_rank_count);

/// `host_rank_count` is the number of the job's ranks on the host. The findings have no ranks.
[[nodiscard]] Findings evaluate_resource_limits(const ResourceLimits& limits, int host_rank_count);

}  // namespace gpucheck
