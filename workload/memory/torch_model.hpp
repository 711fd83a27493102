// Lowers each layer of a graph to the PyTorch operators that transformers and peft call for it.
#pragma once

#include "workload/memory/operators.hpp"
#include "workload/memory/recorded_pass.hpp"
#include "workload/training/model/graph.hpp"
#include "workload/workload.hpp"

namespace gpucheck::torch {

/// A trainable or frozen parameter. It has no storage here, because its owner depends on the sharding.
struct Weight {
  Tensor tensor;
  NodeId first_consumer;
  PassParameter::Kind kind = PassParameter::Kind::other;
};

class TorchModel {
 public:
  /// Allocates the model's buffers and one batch of inputs.
  TorchModel(const Graph& graph, const TrainingConfig& training_config, Operators& operators);

  /// Returns the graph's parameters, followed by the LoRA adapters.
  [[nodiscard]] const std::vector<Weight>& get_weights() const { return weights_; }

  /// Receives the index of a block and the function that runs the block. A block that is not run returns its input.
  using BlockWrapper = std::function<void(std::size_t block, const std::function<void()>& run_block_body)>;
  /// Calls `block_wrapper` for each block. Returns the model's outputs, with the loss last.
  [[nodiscard]] std::vector<Tensor> run_forward(const BlockWrapper& block_wrapper);

 private:
  using Values = std::map<NodeId, Tensor>;
  using Masks = std::map<Index, Tensor>;  // By attention window.
  struct LayerCall {
    NodeId id;
    Shape shape;
    std::vector<Tensor> inputs;

    [[nodiscard]] AffineSize get_element_count() const { return {0, shape.count_elements()}; }
  };

  void run_nodes(Block nodes, Values& values);
  void run_block(Block block, Values& values);
  [[nodiscard]] const Tensor& get_weight(ParameterId id) const { return weights_[id].tensor; }
  [[nodiscard]] bool has_padding_mask(const layers::Attention& layer) const {
    return graph_.has_padding_mask && !layer.options.ignores_padding;
  }
  [[nodiscard]] const Tensor& get_attention_mask(const layers::Attention& layer, DataType type);
  /// Replaces the keys and values in `call` with the key-value cache's copies.
  void append_to_kv_cache(LayerCall& call);
  [[nodiscard]] Tensor run_fused_attention(const layers::Attention& layer, const LayerCall& call);
  [[nodiscard]] Tensor run_flash_attention(const layers::Attention& layer, const LayerCall& call);
  [[nodiscard]] Tensor run_attention_kernel(const layers::Attention& layer, std::vector<Tensor> inputs, bool has_mask);
  [[nodiscard]] Tensor run_quantized_linear(const layers::Linear& layer, const LayerCall& call);
  [[nodiscard]] Tensor run_fused_loss(const Tensor& hidden_states, const Tensor& weight);
  [[nodiscard]] Tensor run_unfused_attention(const layers::Attention& layer, const LayerCall& call);

  Tensor lower_layer(const layers::ImageInput& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Embedding& layer, const LayerCall& call);
  Tensor lower_layer(const layers::AddTableRows& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Linear& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Norm& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Activation& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Add& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Multiply& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Dropout& layer, const LayerCall& call);
  Tensor lower_layer(const layers::SplitHeads& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Attention& layer, LayerCall& call);
  Tensor lower_layer(const layers::MergeHeads& layer, const LayerCall& call);
  Tensor lower_layer(const layers::PrependToken& layer, const LayerCall& call);
  Tensor lower_layer(const layers::SelectToken& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Convolution& layer, const LayerCall& call);
  Tensor lower_layer(const layers::BatchNorm& layer, const LayerCall& call);
  Tensor lower_layer(const layers::MaxPool& layer, const LayerCall& call);
  Tensor lower_layer(const layers::MeanPool& layer, const LayerCall& call);
  Tensor lower_layer(const layers::Loss& layer, const LayerCall& call);

  const Graph& graph_;
  TrainingConfig training_config_;
  Operators& torch_;
  std::vector<Weight> weights_;
  std::map<NodeId, ParameterId> adapters_;  // The first of each linear layer's two adapter matrices.
  std::vector<NodeId> last_consumers_;
  Tensor input_, labels_, padding_mask_;
  std::vector<Tensor> buffers_;
  std::vector<Tensor> graph_references_;  // Referenced by the autograd graph, even under checkpointing.
  Tensor last_norm_, attention_weights_;  // Python variables reference these until their block returns.

  // The state of the current forward pass.
  Masks masks_;
  std::vector<Tensor> kv_cache_;
  Tensor logits_;
  bool is_forward_complete_ = false;  // Any later layer call is a recomputation.
};

}  // namespace gpucheck::torch
