// Runs independent reads on several threads, which also overlaps their latency on a network file system.
#pragma once

#include <cstddef>
#include <functional>

namespace gpucheck {

/// Calls `run_task` once for each index below `task_count`, and waits for all calls. Rethrows a task's exception.
void run_in_parallel(std::size_t task_count, const std::function<void(std::size_t)>& run_task);

}  // namespace gpucheck
