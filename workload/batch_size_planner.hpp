// Computes the maximum and recommended batch size of a workload from its memory plan and the device's capacity.
#pragma once

#include "workload/recommendation.hpp"

namespace gpucheck {

class BatchSizePlanner {
 public:
  /// `capacity_bytes` is the memory available to PyTorch's allocator. Throws UsageError if the pass of the workload
  /// cannot be recorded.
  BatchSizePlanner(const BatchRequest& request, int rank_count, std::int64_t capacity_bytes);

  /// The result's `pass_source` is never null.
  [[nodiscard]] const BatchRequest& get_request() const { return request_; }
  [[nodiscard]] const ModelSummary& get_summary() const { return pass_->summary; }
  /// The plan includes gradient accumulation if the global batch requires it. It is only for peaks, not for replays.
  [[nodiscard]] const MemoryPlan& get_plan() const { return plan_; }
  /// Returns the largest batch size in the request's range that fits, or 0.
  [[nodiscard]] Index find_max_batch() const;

  /// Returns a batch size up to `max_batch` that fits in PyTorch's allocator with `headroom_bytes` unused. The loop
  /// keeps the model's outputs, unless the request discards them.
  [[nodiscard]] Recommendation recommend_batch(Index max_batch, std::int64_t headroom_bytes) const;

 private:
  [[nodiscard]] MemoryPlan make_plan(const TrainingLoop& loop) const;

  BatchRequest request_;
  int rank_count_;
  std::int64_t capacity_bytes_;
  std::shared_ptr<const RecordedPass> pass_;
  MemoryPlan plan_;
};

}  // namespace gpucheck
