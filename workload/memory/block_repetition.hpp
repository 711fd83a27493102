// Records one block for a run of identical blocks, and repeats its events in place of the others.
#pragma once

#include "workload/memory/recorded_pass.hpp"

namespace gpucheck {

struct Graph;

/// The `skipped_count` blocks after `recorded_block` are not simulated. The block before `recorded_block` and the one
/// after the skipped blocks make the same allocations as it does, because neither is the first or last of the run.
struct BlockRun {
  std::int32_t recorded_block = 0, skipped_count = 0;

  [[nodiscard]] bool is_skipped(std::int32_t block) const {
    return block > recorded_block && block <= recorded_block + skipped_count;
  }
};

[[nodiscard]] std::vector<BlockRun> list_block_runs(const Graph& graph);

/// Adds the allocations and events of the skipped blocks to `pass`, and sets its `peak_events`. The result equals the
/// pass of all blocks, except for the order of consecutive deallocations.
void insert_skipped_blocks(RecordedPass& pass, const BlockRun& run);

}  // namespace gpucheck
