// Predicts which batch sizes fit, from the allocator histories of a program at two or more batch sizes.
#pragma once

#include <map>

#include "workload/batch_search.hpp"
#include "workload/memory/allocator_config.hpp"
#include "workload/snapshot/history_fit.hpp"

namespace gpucheck {

/// By batch size, the histories of a program's processes and GPUs, each time in the same order.
using HistoriesByBatch = std::map<Index, std::vector<AllocatorHistory>>;

struct AllocatorCapacity {
  std::int64_t bytes = 0;
  /// False for a limit that gpucheck enforces by sampling. PyTorch releases its cache only when the driver is full.
  bool releases_cache = true;
  /// A batch must fit both with and without these bytes, because more memory can cause more fragmentation.
  std::int64_t headroom_bytes = 0;
};

/// The reasons why a prediction may be inaccurate.
struct PredictionCaveats {
  bool is_unaligned = false;
  bool has_variable_lengths = false;
  /// The batch size of a history that begins after the start of the first step, which causes most fragmentation.
  std::optional<Index> batch_without_first_step;
  bool has_second_pass = false;    // Otherwise kept gradients cannot be distinguished from optimizer state.
  bool assumes_next_step = false;  // A history ends after the first optimizer step.
};

class MemoryPrediction {
 public:
  /// Replays the events of each batch size from `min_reference_batch`, because any of them may cover the most steps.
  /// Throws UsageError if `histories` cannot be compared, or if one of them lacks an entire training step.
  explicit MemoryPrediction(const HistoriesByBatch& histories, Index min_reference_batch = 0,
                            AllocatorConfig allocator = {});

  [[nodiscard]] const PredictionCaveats& get_caveats() const { return caveats_; }
  [[nodiscard]] bool depends_on_batch_size() const;
  /// Returns the highest live bytes on any GPU, without fragmentation.
  [[nodiscard]] std::int64_t compute_peak_bytes(Index batch) const;
  /// True if the allocator replay succeeds on every GPU.
  [[nodiscard]] bool can_fit_batch(Index batch, AllocatorCapacity capacity) const;
  /// Returns the largest size in `range`, up to `max_batch`, that fits, or 0.
  [[nodiscard]] Index find_max_batch(const BatchRange& range, Index max_batch, AllocatorCapacity capacity) const;
  /// Returns the largest size that fits and leaves a margin below `max_batch`, or 0. The margin is less than one sample
  /// if `max_batch` is small, and is omitted if only `range` limits it.
  [[nodiscard]] Index find_safe_batch(const BatchRange& range, Index max_batch, AllocatorCapacity capacity) const;

 private:
  void add_device(std::span<const BatchHistory> histories, Index min_reference_batch);

  std::vector<FittedHistory> fits_;
  AllocatorConfig allocator_;
  PredictionCaveats caveats_;
  std::vector<std::pair<Index, std::int64_t>> failures_;  // Each batch size and capacity that ran out of memory.
};

}  // namespace gpucheck
