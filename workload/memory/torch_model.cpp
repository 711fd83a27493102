#include "workload/memory/torch_model.hpp"

#include <algorithm>
#include <span>

#include "workload/training/model/lora_targets.hpp"

namespace gpucheck::torch {

TorchModel::TorchModel(const Graph& graph, const TrainingConfig& training_config, Operators& operators)
    : graph_{graph}, training_config_{training_config}, torch_{operators}, last_consumers_(graph.get_node_count()) {
  for (const Parameter& parameter : graph.parameters) {
    Tensor tensor = torch_.make_parameter(parameter.shape.count_elements(), training_config.get_weight_type());
    if (training_config.lora_rank > 0) tensor.node = nullptr;
    weights_.push_back({tensor, parameter.first_consumer});
  }
  for (NodeId id = 0; id < graph.get_node_count(); ++id) {
    const Node& node = graph.nodes[id];
    for (const NodeId input : node.inputs) last_consumers_[input] = id;
    const auto* linear = std::get_if<layers::Linear>(&node.layer);
    if (linear != nullptr && !linear->module_path.empty() && !linear->is_output_embedding)
      weights_[linear->weight].kind = PassParameter::Kind::linear;
    if (const auto* embedding = std::get_if<layers::Embedding>(&node.layer))
      weights_[embedding->table].kind = PassParameter::Kind::embedding;
    if (const auto* positions = std::get_if<layers::AddTableRows>(&node.layer); positions != nullptr && graph.seq_len)
      weights_[positions->table].kind = PassParameter::Kind::embedding;
    if (linear != nullptr && has_lora_adapter(*linear, training_config)) {
      adapters_[id] = static_cast<ParameterId>(weights_.size());
      for (const Index width : {graph.get_input_shape(node).columns, node.shape.columns}) {
        weights_.push_back(
            {torch_.make_parameter(width * training_config.lora_rank, DataType::fp32), id});  // peft uses fp32.
      }
    }
    if (std::holds_alternative<layers::BatchNorm>(node.layer)) {  // Running mean, variance and batch count.
      for (const Index count : {node.shape.rows, node.shape.rows, Index{1}}) {
        buffers_.push_back(torch_.allocate_tensor({count}, training_config.get_weight_type(), MemoryCategory::weights));
      }
    }
  }
  const Shape input_shape = graph.nodes.front().shape;
  input_ = graph.image_size
               ? torch_.allocate_tensor({0, input_shape.count_elements()}, training_config.get_weight_type())
               : torch_.allocate_tensor({0, input_shape.rows}, DataType::int64);
  labels_ = torch_.allocate_tensor({0, graph.get_logits_shape().rows}, DataType::int64);
  if (graph.has_padding_mask) padding_mask_ = torch_.allocate_tensor({0, input_shape.rows}, DataType::int64);
}

std::vector<Tensor> TorchModel::run_forward(const BlockWrapper& block_wrapper) {
  Values values;
  std::vector<Tensor> outputs;
  Tensor stack_input;  // The model references its embeddings while it loops over the blocks.
  std::size_t block = 0;
  for (const Block segment : graph_.list_segments()) {
    if (segment.end - segment.begin > 1) {
      const NodeId input = graph_.nodes[segment.begin].inputs.at(0);
      if (!stack_input.storage) stack_input = values.at(input);
      block_wrapper(block++, [&] {
        if (graph_.returns_hidden_states) outputs.push_back(values.at(input));
        run_block(segment, values);
        if (graph_.returns_hidden_states) outputs.push_back(values.at(segment.end - 1));
      });
      if (!values.contains(segment.end - 1)) values[segment.end - 1] = std::move(values.extract(input).mapped());
    } else {
      masks_.clear();
      stack_input = {};
      run_nodes(segment, values);
    }
  }
  torch_.exit_autocast();
  is_forward_complete_ = true;
  std::ranges::move(std::exchange(kv_cache_, {}), std::back_inserter(outputs));
  outputs.push_back(std::exchange(logits_, {}));
  outputs.push_back(values.at(graph_.get_node_count() - 1));
  return outputs;
}

void TorchModel::run_nodes(Block nodes, Values& values) {
  for (NodeId id = nodes.begin; id < nodes.end; ++id) {
    const Node& node = graph_.nodes[id];
    LayerCall call{id, node.shape};
    call.inputs.reserve(node.inputs.size());
    for (const NodeId input : node.inputs) call.inputs.push_back(values.at(input));
    for (const NodeId input : node.inputs) {
      if (last_consumers_[input] == id) values.erase(input);
    }
    values[id] = std::visit([&](const auto& layer) { return lower_layer(layer, call); }, node.layer);
    if (std::holds_alternative<layers::Norm>(node.layer)) last_norm_ = values[id];
  }
  last_norm_ = attention_weights_ = {};
}

void TorchModel::run_block(Block block, Values& values) {
  const Values arguments = values;  // The caller references the arguments until the block returns.
  if (!training_config_.checkpointing) return run_nodes(block, values);
  const auto masks = std::make_shared<Masks>();
  torch_.run_checkpointed_segment([&] { run_nodes(block, values); },
                                  [this, block, arguments, masks] {
                                    Values recomputed_values = arguments;
                                    masks_ = *masks;
                                    run_nodes(block, recomputed_values);
                                    masks_.clear();
                                    torch_.exit_autocast();
                                  });
  *masks = masks_;
}

Tensor TorchModel::lower_layer(const layers::ImageInput&, const LayerCall&) { return input_; }

Tensor TorchModel::lower_layer(const layers::Embedding& layer, const LayerCall& call) {
  Tensor embeddings = torch_.resize_tensor(get_weight(layer.table), call.get_element_count());
  // With checkpointing, transformers and peft make the output of frozen embeddings a leaf that requires a gradient.
  if (training_config_.checkpointing && embeddings.node == nullptr) {
    torch_.require_gradient(embeddings);
    graph_references_.push_back(embeddings);
  }
  return embeddings;
}

Tensor TorchModel::lower_layer(const layers::AddTableRows& layer, const LayerCall& call) {
  return torch_.add_tensors(call.inputs[0],
                            torch_.resize_tensor(get_weight(layer.table), {layer.period * call.shape.columns}));
}

Tensor TorchModel::run_quantized_linear(const layers::Linear& layer, const LayerCall& call) {
  // bitsandbytes dequantizes the weight in backward, and returns the type of its input even under autocast.
  const Tensor& x = call.inputs[0];
  const AffineSize weight_count = get_weight(layer.weight).count;
  const auto run_matmul = [&](const Tensor& input) {
    return torch_.run_operator({.inputs = {input},
                                .count = call.get_element_count(),
                                .type = input.type,
                                .temporary_bytes = weight_count * get_element_size(input.type),
                                .temporary_category = MemoryCategory::scratch});
  };
  if (training_config_.quantization == Quantization::int8) {
    // MatMul8bitLt keeps its input in an attribute, quantizes it to 1 byte, and accumulates in 4 bytes.
    if (x.node != nullptr && !is_forward_complete_) graph_references_.push_back(x);
    const Tensor quantized_input = torch_.allocate_tensor(x.count, DataType::uint8, MemoryCategory::scratch);
    const Tensor accumulator =
        torch_.allocate_tensor(call.get_element_count(), DataType::fp32, MemoryCategory::scratch);
    return run_matmul(x);
  }
  const Tensor input = torch_.cast_tensor(x, training_config_.get_compute_type());
  const Tensor dequantized_weight = torch_.allocate_tensor(weight_count, input.type, MemoryCategory::scratch);
  return torch_.cast_tensor(run_matmul(input), x.type);
}

Tensor TorchModel::run_fused_loss(const Tensor& hidden_states, const Tensor& weight) {
  // Liger's FusedLinearCrossEntropy computes both gradients in the forward pass. A chunk of logits has up to twice the
  // elements of `hidden_states`, and the previous chunk is still allocated.
  std::vector<Tensor> gradients;
  for (const Tensor& input : {hidden_states, weight}) {
    if (input.node != nullptr) gradients.push_back(torch_.allocate_tensor(input.count, input.type));
  }
  {
    const DataType type = training_config_.get_compute_type();
    const Tensor previous_chunk = torch_.allocate_tensor(hidden_states.count * 2, type, MemoryCategory::logits);
    const Tensor chunk = torch_.allocate_tensor(hidden_states.count * 2, type, MemoryCategory::logits);
    // The product for the weight's gradient, or else autocast's copy of the weight.
    if (weight.node != nullptr || weight.type != type) static_cast<void>(torch_.allocate_tensor(weight.count, type));
  }
  return torch_.run_operator(
      {{hidden_states, weight}, {1}, DataType::fp32, std::move(gradients), false, BackwardKind::precomputed});
}

Tensor TorchModel::lower_layer(const layers::Linear& layer, const LayerCall& call) {
  if (training_config_.has_fused_loss && layer.is_output_embedding)
    return run_fused_loss(call.inputs[0], get_weight(layer.weight));
  const bool is_quantized =
      training_config_.quantization != Quantization::none && weights_[layer.weight].kind == PassParameter::Kind::linear;
  Tensor y = is_quantized ? run_quantized_linear(layer, call)
                          : torch_.run_gemm(call.inputs[0], get_weight(layer.weight), call.get_element_count(),
                                            layer.bias ? get_weight(*layer.bias) : Tensor{});
  if (const auto adapter = adapters_.find(call.id); adapter != adapters_.end()) {
    const Tensor input = torch_.cast_tensor(call.inputs[0], DataType::fp32);
    Tensor adapter_output =
        torch_.run_gemm(torch_.run_dropout(input, static_cast<float>(training_config_.lora_dropout.value_or(0))),
                        get_weight(adapter->second), {0, call.shape.rows * training_config_.lora_rank});
    adapter_output = torch_.run_gemm(adapter_output, get_weight(adapter->second + 1), call.get_element_count());
    adapter_output = torch_.copy_tensor(adapter_output);
    const DataType type = y.type;
    y = torch_.add_tensors(y, adapter_output);
    adapter_output = {};
    y = torch_.cast_tensor(y, type);
  }
  const Node& next = graph_.nodes[call.id + 1];
  if (std::holds_alternative<layers::SplitHeads>(next.layer) &&
      next.shape.count_elements() < call.shape.count_elements()) {
    return torch_.run_operator(
        {.inputs = {y}, .count = y.count, .type = y.type, .backward = BackwardKind::gather_views, .output = y.storage});
  }
  return y;
}

Tensor TorchModel::lower_layer(const layers::Norm& layer, const LayerCall& call) {
  const AffineSize rows{0, call.shape.count_elements() / graph_.parameters[layer.weight].shape.columns};
  if (layer.bias) {
    return torch_.run_normalization(torch_.cast_to_fp32_if_autocast(call.inputs[0]), get_weight(layer.weight),
                                    get_weight(*layer.bias), rows);
  }
  Tensor x = torch_.cast_tensor(call.inputs[0], DataType::fp32);
  const Tensor variance = torch_.resize_tensor(torch_.run_power(x), rows);
  x = torch_.multiply_tensors(x, torch_.run_saving_output(variance));
  return torch_.multiply_tensors(torch_.cast_tensor(x, call.inputs[0].type), get_weight(layer.weight));
}

Tensor TorchModel::lower_layer(const layers::Activation& layer, const LayerCall& call) {
  const Tensor& x = call.inputs[0];
  if (!layer.is_unfused)
    return needs_output_for_derivative(layer.kind) ? torch_.run_saving_output(x) : torch_.run_saving_input(x);
  // 0.5 * x * (1 + tanh(c * (x + 0.044715 * x ^ 3)))
  const Tensor half = torch_.copy_tensor(x);
  Tensor gate = torch_.run_power(x);
  gate = torch_.copy_tensor(gate);
  gate = torch_.add_tensors(x, gate);
  gate = torch_.copy_tensor(gate);
  gate = torch_.run_saving_output(gate);
  gate = torch_.add_tensors(gate, {.type = gate.type});
  return torch_.multiply_tensors(half, gate);
}

Tensor TorchModel::lower_layer(const layers::Add&, const LayerCall& call) {
  return torch_.add_tensors(call.inputs[0], call.inputs[1]);
}

Tensor TorchModel::lower_layer(const layers::Multiply&, const LayerCall& call) {
  return torch_.multiply_tensors(call.inputs[0], call.inputs[1]);
}

Tensor TorchModel::lower_layer(const layers::Dropout& layer, const LayerCall& call) {
  return torch_.run_dropout(call.inputs[0], layer.rate);
}

Tensor TorchModel::lower_layer(const layers::SplitHeads& layer, const LayerCall& call) {
  Tensor x = call.inputs[0];
  x.count = call.get_element_count();
  if (layer.rotary_base == 0) return x;
  // x * cos + rotate_half(x) * sin, with one small table for all layers.
  const Tensor angles{.count = {layer.heads.positions * layer.heads.features},
                      .type = training_config_.get_weight_type()};
  const Tensor cosine_term = torch_.multiply_tensors(x, angles);
  return torch_.add_tensors(cosine_term, torch_.multiply_tensors(torch_.copy_tensor(x), angles));
}

const Tensor& TorchModel::get_attention_mask(const layers::Attention& layer, DataType type) {
  // Each sample has a separate mask, except that without padding SDPA broadcasts one boolean matrix.
  const Index entry_count = layer.queries.positions * layer.key_count;
  const bool is_broadcast = type == DataType::uint8 && !has_padding_mask(layer);
  Tensor& mask = masks_[layer.options.window];
  if (!mask.storage)
    mask = torch_.allocate_tensor(is_broadcast ? AffineSize{entry_count} : AffineSize{0, entry_count}, type);
  return mask;
}

void TorchModel::append_to_kv_cache(LayerCall& call) {
  // DynamicCache concatenates keys and values to empty tensors. Under autocast, rotary embeddings make the keys fp32.
  const DataType key_type = call.inputs[1].type;
  for (Tensor& states : std::span{call.inputs}.subspan(1)) {
    const DataType type = training_config_.promotes_cached_values ? key_type : states.type;
    states = kv_cache_.emplace_back(torch_.run_operator({{states}, states.count, type}));
  }
}

Tensor TorchModel::run_unfused_attention(const layers::Attention& layer, const LayerCall& call) {
  const auto& [positions, key_heads, group, features] = layer.queries;
  const bool is_eager = training_config_.attention == AttentionKind::eager;
  // A batched GEMM copies each operand into a contiguous layout, after keys and values are repeated for their group.
  const auto prepare_operand = [&](const Tensor& x, Index repeat_count) {
    const Tensor contiguous = torch_.resize_tensor(x, x.count * repeat_count);
    return torch_.cast_for_gemm(contiguous);
  };
  const Tensor keys = prepare_operand(call.inputs[1], group);
  Tensor scores =
      torch_.run_gemm(prepare_operand(call.inputs[0], 1), keys, {0, key_heads * group * positions * layer.key_count});
  if (is_eager) scores = torch_.copy_tensor(scores);
  if (is_eager && (layer.options.window > 0 || has_padding_mask(layer))) {
    scores = torch_.add_tensors(scores, get_attention_mask(layer, training_config_.get_weight_type()));
  }
  if (layer.options.fp32_softmax) scores = torch_.cast_tensor(scores, DataType::fp32);
  scores = torch_.run_softmax(scores);
  if (layer.options.downcasts_probabilities) scores = torch_.cast_tensor(scores, call.inputs[0].type);
  scores = torch_.run_dropout(scores, layer.options.dropout);
  if (is_eager) attention_weights_ = scores;
  return torch_.copy_tensor(torch_.run_gemm(scores, prepare_operand(call.inputs[2], group), call.get_element_count()));
}

Tensor TorchModel::lower_layer(const layers::Attention& layer, LayerCall& call) {
  if (graph_.returns_kv_cache(training_config_.checkpointing)) append_to_kv_cache(call);
  if (training_config_.attention == AttentionKind::flash) return run_flash_attention(layer, call);
  // Without a mask, only flash attention supports grouped queries, and it does not support fp32. The unfused fallback
  // needs more memory than the masked kernel, and also applies to padded data: transformers drops the mask if no sample
  // is padded.
  const bool uses_unfused_fallback = layer.queries.group > 1 && training_config_.get_compute_type() == DataType::fp32 &&
                                     !layer.options.has_sliding_window;
  if (training_config_.attention == AttentionKind::eager || uses_unfused_fallback)
    return run_unfused_attention(layer, call);
  return run_fused_attention(layer, call);
}

Tensor TorchModel::run_fused_attention(const layers::Attention& layer, const LayerCall& call) {
  const Index group = layer.queries.group;
  // With a mask, transformers repeats grouped keys and values, and each call converts the bools to an additive bias.
  const bool has_mask = layer.options.has_sliding_window || has_padding_mask(layer);
  std::vector<Tensor> inputs = call.inputs;
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    if (k > 0 && has_mask && group > 1) inputs[k] = torch_.resize_tensor(inputs[k], inputs[k].count * group);
    inputs[k] = torch_.cast_for_gemm(inputs[k]);
  }
  return run_attention_kernel(layer, std::move(inputs), has_mask);
}

Tensor TorchModel::run_flash_attention(const layers::Attention& layer, const LayerCall& call) {
  // With padding, transformers gathers the unpadded tokens of each input, and scatters the output.
  std::vector<Tensor> inputs;
  inputs.reserve(call.inputs.size());
  for (const Tensor& input : call.inputs) {
    const Tensor cast_input = torch_.cast_for_gemm(input);
    inputs.push_back(has_padding_mask(layer) ? torch_.copy_tensor(cast_input) : cast_input);
  }
  const Tensor output = run_attention_kernel(layer, inputs, /*has_mask=*/false);
  return has_padding_mask(layer) ? torch_.copy_tensor(output) : output;
}

Tensor TorchModel::run_attention_kernel(const layers::Attention& layer, std::vector<Tensor> inputs, bool has_mask) {
  const auto& [positions, key_heads, group, features] = layer.queries;
  const AffineSize output_count = inputs[0].count;
  const DataType type = inputs[0].type;
  std::vector<Tensor> saved = inputs;
  saved.push_back(
      torch_.allocate_tensor({0, key_heads * group * positions}, DataType::fp32));  // Each row's log-sum-exp.
  if (has_mask) {
    static_cast<void>(get_attention_mask(layer, DataType::uint8));
    saved.push_back(torch_.allocate_tensor({0, positions * layer.key_count}, type));
  }
  // The backward workspace of flash attention and of cuDNN's attention, which PyTorch prefers on Hopper: fp32
  // accumulators for the queries' gradient and each row's softmax sum, and the gradients of grouped keys and values
  // at the queries' size.
  constexpr Index tile_rows = 128;
  const Index padded_row_count = key_heads * group * ((positions + tile_rows - 1) / tile_rows * tile_rows);
  const Index accumulator_bytes = padded_row_count * (features + 1) * get_element_size(DataType::fp32);
  const Index grouped_gradient_bytes = group > 1 ? 2 * output_count.per_sample * get_element_size(type) : 0;
  const AffineSize workspace{0, accumulator_bytes + grouped_gradient_bytes};
  return torch_.run_operator({std::move(inputs), output_count, type, std::move(saved), true, BackwardKind::input_shaped,
                              workspace, MemoryCategory::scratch});
}

Tensor TorchModel::lower_layer(const layers::MergeHeads&, const LayerCall& call) { return call.inputs[0]; }

Tensor TorchModel::lower_layer(const layers::PrependToken& layer, const LayerCall& call) {
  return torch_.run_operator(
      {{call.inputs[0], get_weight(layer.token)}, call.get_element_count(), training_config_.get_weight_type()});
}

Tensor TorchModel::lower_layer(const layers::SelectToken&, const LayerCall& call) {
  return torch_.run_operator({.inputs = call.inputs,
                              .count = call.get_element_count(),
                              .type = call.inputs[0].type,
                              .output = call.inputs[0].storage});
}

Tensor TorchModel::lower_layer(const layers::Convolution& layer, const LayerCall& call) {
  return torch_.run_convolution(call.inputs[0], get_weight(layer.weight), call.get_element_count());
}

Tensor TorchModel::lower_layer(const layers::BatchNorm& layer, const LayerCall& call) {
  return torch_.run_normalization(call.inputs[0], get_weight(layer.weight), get_weight(layer.bias), {call.shape.rows});
}

Tensor TorchModel::lower_layer(const layers::MaxPool&, const LayerCall& call) {
  return torch_.run_operator({call.inputs,
                              call.get_element_count(),
                              call.inputs[0].type,
                              {call.inputs[0], torch_.allocate_tensor(call.get_element_count(), DataType::int64)}});
}

Tensor TorchModel::lower_layer(const layers::MeanPool&, const LayerCall& call) {
  return torch_.resize_tensor(call.inputs[0], call.get_element_count());
}

Tensor TorchModel::lower_layer(const layers::Loss& layer, const LayerCall& call) {
  using enum layers::Loss::Logits;
  if (training_config_.has_fused_loss) return call.inputs[0];  // The output embedding has computed the loss.
  logits_ = layer.logits == add_bias_buffer
                ? torch_.add_tensors(call.inputs[0], {.type = training_config_.get_weight_type()})
                : call.inputs[0];
  Tensor x =
      torch_.run_saving_output(layer.logits == cast_to_fp32 ? torch_.cast_tensor(logits_, DataType::fp32) : logits_);
  x = torch_.cast_to_fp32_if_autocast(x);
  return torch_.run_operator({{x}, {1}, x.type, {x}});
}

}  // namespace gpucheck::torch
