// Traces the allocations of a PyTorch training loop: the model, the optimizer, and DDP or sharding.
#pragma once

#include "workload/memory/recorded_pass.hpp"

namespace gpucheck {

struct TrainingLoop {
  int rank_count = 1;
  bool accumulates_gradients = false;  // Gradients stay allocated during a second micro-batch.
  bool keeps_outputs = false;          // The model's outputs stay referenced until the next forward pass returns.
  bool includes_first_step = false;    // That step allocates the optimizer state, which affects fragmentation.
  bool is_peak_only = false;  // Uses the pass's `peak_events`, so the trace is not valid for an allocator replay.
};

/// `pass` is that of `get_pass_workload` for `training_config` and `loop.rank_count`.
[[nodiscard]] Trace trace_training_loop(const RecordedPass& pass, const TrainingConfig& training_config,
                                        const TrainingLoop& loop);

}  // namespace gpucheck
