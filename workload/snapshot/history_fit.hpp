// Turns one allocator history into a trace for any batch size, by comparison with histories at other batch sizes.
#pragma once

#include <span>

#include "workload/snapshot/memory_snapshot.hpp"

namespace gpucheck {

struct BatchHistory {
  Index batch;
  const AllocatorHistory* history;
};

struct FittedHistory {
  /// A size of `coefficient * batch * batch` bytes, such as the logits of a contrastive loss.
  struct QuadraticSize {
    std::size_t allocation;
    double coefficient;
  };

  Trace trace;
  std::vector<QuadraticSize> quadratic_sizes = {};
  std::size_t initial_count = 0;      // As in AllocatorHistory.
  bool has_variable_lengths = false;  // The bytes per sample differ between the histories.
  bool is_aligned = true;             // Nearly all bytes that depend on the batch size have a counterpart.

  /// Returns a trace that is valid at `batch`.
  [[nodiscard]] Trace make_trace(Index batch) const;
};

/// Fits the events of `histories[reference_index]`. `histories` has two or more ascending batch sizes. An allocation
/// without a counterpart is assumed to be proportional to the batch size.
[[nodiscard]] FittedHistory fit_history(std::span<const BatchHistory> histories, std::size_t reference_index);

}  // namespace gpucheck
