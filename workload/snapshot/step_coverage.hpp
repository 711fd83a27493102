// Finds the training steps in a fitted history, from the live bytes that depend on the batch size, and reconstructs the
// steps before and after it. Fragmentation accumulates over the first few steps, so the replay needs them.
#pragma once

#include <optional>

#include "workload/snapshot/memory_snapshot.hpp"

namespace gpucheck {

struct StepCoverage {
  /// How often the activations peak. If they do so twice, the history contains an entire forward and backward pass.
  int peak_count = 0;
  double max_bytes_per_sample = 0;
  /// The increase of the live constant bytes, from the first peak to the last.
  double constant_growth_bytes = 0;
  /// The index of the event after each backward pass, where the fewest activations are live.
  std::vector<std::size_t> backward_ends;
  /// The constant allocations that are made after the last peak and never freed, if the constant bytes had not been as
  /// high before. That is the optimizer state of a first step, which will be live during the next forward pass.
  std::vector<std::int32_t> late_allocations;
};

[[nodiscard]] StepCoverage analyze_step_coverage(const Trace& trace);

/// True if the events after the first `initial_count` contain an entire forward and backward pass. Without one, some
/// allocations of another history have no counterpart, or are matched with an unrelated one.
[[nodiscard]] bool contains_entire_step(const Trace& trace, std::size_t initial_count, const StepCoverage& coverage);

/// True if the history began before the program's first step, which determines the segments of the optimizer state.
/// `trace` is the fitted trace of `history`.
[[nodiscard]] bool contains_first_step(const AllocatorHistory& history, const Trace& trace,
                                       const StepCoverage& coverage);

/// Moves the events of `allocations`, which must never be freed, to the start of `trace`.
void move_allocations_to_start(Trace& trace, const std::vector<std::int32_t>& allocations);

/// The first optimizer step allocates its state inside the cached segments of activations, which can then never be
/// released. If that step precedes the history, this returns `trace` with two of every three equal permanent blocks
/// among its first `initial_count` allocated after the first backward pass, as Adam's moments are.
[[nodiscard]] std::optional<Trace> reconstruct_first_step(const Trace& trace, std::size_t initial_count,
                                                          const StepCoverage& coverage);

/// Returns `trace` up to its last backward pass, followed by `repeat_count` copies of the step that ends there. With
/// one backward pass, the step is all events after the `initial_count` blocks. Returns nullopt if there is none.
[[nodiscard]] std::optional<Trace> repeat_last_step(const Trace& trace, std::size_t initial_count, int repeat_count);

}  // namespace gpucheck
