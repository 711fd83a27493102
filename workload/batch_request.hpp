// What the user asks of the batch stage: the workload, the batch sizes to search, and the source of the memory trace.
#pragma once

#include <memory>

#include "workload/batch_search.hpp"
#include "workload/memory/allocator_config.hpp"
#include "workload/training/model/config.hpp"

namespace gpucheck {

class PassSource;

/// The source of the allocation trace. --engine accepts the first three.
enum class Engine { automatic, builtin, pytorch, snapshot, command };
GPUCHECK_ENUM_NAMES(Engine, "auto", "builtin", "pytorch", "snapshot", "command")

struct BatchRequest {
  Workload workload;
  ConfigJson config;  // The model's config.json, after it has been read.
  BatchRange range;
  std::optional<Index> batch_size, global_batch;
  bool has_explicit_precision = false;
  Engine engine = Engine::automatic;        // Loading the config resolves it to `builtin` or `pytorch`.
  std::shared_ptr<PassSource> pass_source;  // Caches its passes. If null, each planner uses the graph of `config`.
  bool trusts_remote_code = false;
  AllocatorConfig allocator;
  bool always_lists_options = false;  // Report the options that save memory even if the batch size is large.
  bool discards_outputs = false;      // The training loop keeps only the loss of each forward pass.
};

}  // namespace gpucheck
