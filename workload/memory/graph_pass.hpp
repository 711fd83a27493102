// Records the forward and backward pass of a built-in graph.
#pragma once

#include "workload/memory/recorded_pass.hpp"
#include "workload/training/model/config.hpp"

namespace gpucheck {

/// `training_config` is that of a result of `get_pass_workload`. Tests set `skips_blocks` to false, to compare the
/// repeated blocks with simulated ones.
[[nodiscard]] RecordedPass record_graph_pass(const Graph& graph, const TrainingConfig& training_config,
                                             bool skips_blocks = true);

/// Returns the source of the built-in engine for the model that `config` describes.
[[nodiscard]] std::shared_ptr<PassSource> make_graph_pass_source(const ConfigJson& config);

}  // namespace gpucheck
