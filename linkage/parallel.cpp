#include "linkage/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace gpucheck {

void run_in_parallel(std::size_t task_count, const std::function<void(std::size_t)>& run_task) {
  // Starting a thread costs about as much as a few cached reads.
  constexpr std::size_t min_tasks_per_thread = 16;
  constexpr std::size_t max_thread_count = 8;
  std::atomic<std::size_t> next_index = 0;
  const auto run_tasks = [&] {
    for (std::size_t index = 0; (index = next_index++) < task_count;) run_task(index);
  };
  // The default launch policy defers a function if the limit on threads has been reached.
  std::vector<std::future<void>> threads;
  while (threads.size() + 1 < std::min(task_count / min_tasks_per_thread, max_thread_count))
    threads.push_back(std::async(run_tasks));
  run_tasks();
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace gpucheck
