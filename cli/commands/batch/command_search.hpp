// Finds the largest batch size by running the user's command at several sizes.
#pragma once

#include "checks/framework/settings.hpp"
#include "cli/commands/batch/batch_command.hpp"
#include "report/report.hpp"

namespace gpucheck {

struct SearchListener {
  std::function<void(std::string_view message)> show_message;
  std::function<void(std::string_view step_description, Seconds elapsed)> show_progress;
  std::function<bool()> is_interrupted;
};

/// Runs `options.command`, with each trial's {scratch} directory under `scratch_root`. Throws UsageError.
[[nodiscard]] Report run_command_search(const Settings& settings, const BatchOptions& options,
                                        const fs::path& scratch_root, const SearchListener& listener);

/// Samples all local GPUs through NVML, because the command selects its GPUs. Throws LibraryError or DeviceError.
[[nodiscard]] std::unique_ptr<MemorySampler> make_gpu_memory_sampler(std::optional<std::int64_t> limit_bytes);

/// Calls `run_search` in a forked child with its own process group, and returns its exit status in both processes. The
/// caller must have only one thread. `scratch_root` is a temporary directory that the last of the two removes.
///
/// A termination signal to either process, or the parent's death, makes `is_search_interrupted` true in the child. If
/// the child dies, the parent terminates the processes that it left.
[[nodiscard]] int run_with_watchdog(const std::function<int(const fs::path& scratch_root)>& run_search);

[[nodiscard]] bool is_search_interrupted();

}  // namespace gpucheck
