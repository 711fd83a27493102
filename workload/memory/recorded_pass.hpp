// One forward and backward pass of a model on one device, without an optimizer or data parallelism. The training loop
// replays it and adds those. The built-in graph and PyTorch both produce it.
#pragma once

#include <span>

#include "workload/memory/trace.hpp"
#include "workload/workload.hpp"

namespace gpucheck {

/// The properties of a model that the planner and the report need.
struct ModelSummary {
  std::string architecture;      // The class name in transformers.
  bool is_head_assumed = false;  // The config names no class with a loss, so a default head is used.
  Index parameter_count = 0;     // Without LoRA adapters.
  std::optional<Index> seq_len, image_size;
  std::optional<Index> max_batch;  // The sizes of the pass are too low above this batch size.
  std::string input_description;   // Replaces the report's "2,048 tokens" if it is not empty, as for audio.
  int block_count = 0;             // The transformer layers: the units of checkpointing and of sharding.
  bool has_attention = false;
  bool has_padding_mask = false;
  bool returns_kv_cache = false;
  bool supports_checkpointing = false;
  bool supports_fused_loss = false;  // The loss is the cross-entropy of a causal language model's output embedding.
  bool supports_smaller_images = false;
  std::vector<std::string> lora_targets;  // The module names, with `all-linear` resolved.
  std::vector<std::string> assumptions;   // Each completes "assumes ...", as for the routing of experts.
};

struct PassParameter {
  enum class Kind {
    other,
    linear,  // The weight of a linear layer that bitsandbytes would quantize: not the output embedding or an adapter.
    embedding,  // The weight of an nn.Embedding.
  };
  Index element_count = 0;
  Index element_bytes = 0;
  Index row_count = 1;  // The output features of a `linear` weight.
  Kind kind = Kind::other;
  std::optional<int> block;  // Empty outside the blocks, and if several blocks share the parameter.
  bool is_trainable = false;
};

struct PassEvent {
  enum class Kind : std::uint8_t {
    allocate,  // `index` is an index into `RecordedPass::allocations`, in this kind and the next two.
    deallocate,
    store_gradient,       // The allocation becomes the gradient of `parameter`. The training loop deallocates it.
    begin_block_forward,  // `index` is a block's index, in this kind and the next three. Recomputation has none.
    end_block_forward,
    begin_block_backward,
    end_block_backward,
    end_forward,  // The model has returned, and its outputs are still allocated.
  };
  Kind kind{};
  std::int32_t index = 0;
  std::int32_t parameter = 0;
};

struct RecordedPass {
  ModelSummary summary;
  std::vector<PassParameter> parameters;         // In the order of the forward pass. A tied weight appears once.
  std::vector<Allocation> resident_allocations;  // Buffers and the input batch, which outlive the pass.
  std::vector<Allocation> allocations;
  /// The pass starts without gradients, and drops every output except the loss directly after `end_forward`. An
  /// allocation with neither a `deallocate` nor a `store_gradient` event is deallocated after the last event.
  std::vector<PassEvent> events;
  std::vector<std::int32_t> outputs;  // The allocations that the model returns: the loss, logits and key-value cache.
  /// If not empty, `events` without temporary allocations that do not determine the peak at any batch size.
  std::vector<PassEvent> peak_events;

  [[nodiscard]] const std::vector<PassEvent>& get_peak_events() const {
    return peak_events.empty() ? events : peak_events;
  }
};

struct PassResult {
  std::shared_ptr<const RecordedPass> pass;  // Null if the model does not support the workload.
  std::string error;                         // The cause, if `pass` is null.
};

class PassSource {
 public:
  PassSource() = default;
  PassSource(const PassSource&) = delete;
  PassSource& operator=(const PassSource&) = delete;
  virtual ~PassSource() = default;

  /// Returns one result for each of `workloads`, which are distinct results of `get_pass_workload` for one model.
  /// Throws UsageError if no pass can be recorded at all.
  [[nodiscard]] virtual std::vector<PassResult> record_passes(std::span<const Workload> workloads) = 0;
};

/// Returns the workload whose pass the training loop needs for `workload` on `rank_count` ranks. The options that only
/// the loop applies are reset, so workloads with equal results share one pass.
[[nodiscard]] Workload get_pass_workload(Workload workload, int rank_count);

/// Assigns MemoryCategory::logits to the activations of `pass` that hold `logit_count` 16-bit or 32-bit values for each
/// sample and are allocated between the last block's forward pass and its backward pass.
void categorize_logits(RecordedPass& pass, Index logit_count);

}  // namespace gpucheck
