// Reads the file that torch.cuda.memory._dump_snapshot writes, in the format of PyTorch 2.1 and later.
#pragma once

#include "base/files.hpp"
#include "workload/memory/trace.hpp"

namespace gpucheck {

inline constexpr std::int64_t max_snapshot_bytes = 2 * GiB;

/// The allocations of one process on one GPU.
struct AllocatorHistory {
  /// Has each requested size in `bytes.fixed`. The first `initial_count` allocations and events are the blocks that
  /// were live when the history began, in address order.
  Trace trace;
  std::size_t initial_count = 0;
  std::int64_t peak_reserved_bytes = 0;
  std::int64_t initial_reserved_bytes = 0;
  bool has_expandable_segments = false;
  bool has_out_of_memory_event = false;  // Excludes an event that another allocation follows directly.
  /// The memory that was available to the allocator, if the last allocation of the history failed.
  std::optional<std::int64_t> exhausted_capacity_bytes;
};

/// Returns the history of each GPU that has allocations, in the order of the device indices. Throws UsageError, with a
/// message that names `path`.
[[nodiscard]] std::vector<AllocatorHistory> read_memory_snapshot(const fs::path& path);

}  // namespace gpucheck
