#include "workload/memory/autograd.hpp"

#include <algorithm>

namespace gpucheck::torch {
namespace {

/// Every storage points to the trace, so only its owner identifies it.
bool shares_storage(const Tensor& a, const Tensor& b) {
  return !a.storage.owner_before(b.storage) && !b.storage.owner_before(a.storage);
}

bool saves_only_inputs(const Operator& op) {
  return !op.saves_output && std::ranges::all_of(op.saved, [&](const Tensor& saved) {
    return std::ranges::any_of(op.inputs, [&](const Tensor& input) { return shares_storage(input, saved); });
  });
}

}  // namespace

Tensor Autograd::allocate_tensor(AffineSize count, DataType type, MemoryCategory category) {
  if (is_recomputation_stopped()) return {.count = count, .type = type};
  const Trace::StorageDeleter deleter{trace_.add_allocation({count * get_element_size(type), category})};
  return {Trace::Storage{&trace_, deleter, std::pmr::polymorphic_allocator<>{&arena_}}, count, type};
}

Tensor Autograd::make_parameter(Index count, DataType type) {
  Tensor parameter{.count = {count}, .type = type};
  require_gradient(parameter);
  return parameter;
}

void Autograd::require_gradient(Tensor& tensor) {
  tensor.node =
      &parameters_.emplace_back(GradientNode{.count = tensor.count, .type = tensor.type, .is_parameter = true});
}

Tensor Autograd::run_operator(Operator op) {
  // An operator saves its inputs before it allocates its output.
  const bool stops_before_output = recomputation_end_ == cursor_ + 1 && saves_only_inputs(op) &&
                                   std::ranges::any_of(op.inputs, [](const Tensor& x) { return x.node != nullptr; });
  Tensor output =
      op.output || stops_before_output ? Tensor{op.output, op.count, op.type} : allocate_tensor(op.count, op.type);
  std::erase_if(op.inputs, [](const Tensor& input) { return input.node == nullptr; });
  if (op.inputs.empty()) return output;

  if (cursor_ == tape_.size()) {
    std::pmr::vector<GradientNode::Input> inputs{&arena_};
    inputs.reserve(op.inputs.size());
    for (Tensor& input : op.inputs) {
      input.storage.reset();
      ++input.node->consumer_count;
      inputs.push_back({input.count, input.type, input.node});
    }
    tape_.push_back({std::move(inputs), op.count, op.type, op.backward, op.temporary_bytes, op.temporary_category,
                     std::pmr::vector<Trace::Storage>{&arena_}});
  }
  GradientNode& node = tape_[cursor_++];
  node.is_checkpointed = node.is_checkpointed || discards_saved_tensors_;
  node.needs_recomputation = discards_saved_tensors_ && (op.saves_output || !op.saved.empty());
  if (!discards_saved_tensors_) {
    node.saved.reserve(op.saved.size() + (op.saves_output ? 1 : 0));
    for (Tensor& tensor : op.saved) node.saved.push_back(std::move(tensor.storage));
    if (op.saves_output) node.saved.push_back(output.storage);
  }
  output.node = &node;
  return output;
}

void Autograd::run_checkpointed_segment(const std::function<void()>& segment, std::function<void()> recompute) {
  const std::size_t begin = cursor_;
  discards_saved_tensors_ = true;
  segment();
  discards_saved_tensors_ = false;
  checkpoints_.push_back({begin, cursor_, std::move(recompute)});
}

void Autograd::add_backward_hook(std::function<void()> hook) { hooks_.push_back({cursor_, std::move(hook)}); }

void Autograd::run_backward() {
  tape_.back().incoming_gradient = allocate_tensor({1}, DataType::fp32).storage;
  for (std::size_t position = tape_.size();; --position) {
    for (; !hooks_.empty() && hooks_.back().position == position; hooks_.pop_back()) hooks_.back().callback();
    while (!checkpoints_.empty() && checkpoints_.back().begin == position) checkpoints_.pop_back();
    if (position == 0) break;
    GradientNode& node = tape_[position - 1];
    if (node.needs_recomputation) {
      cursor_ = checkpoints_.back().begin;
      recomputation_end_ = position;
      checkpoints_.back().recompute();
      recomputation_end_.reset();
    }
    run_node_backward(node);
  }
  tape_.clear();
  cursor_ = 0;
}

void Autograd::run_node_backward(GradientNode& node) {
  std::vector<Trace::Storage>& gradients = input_gradients_;
  gradients.resize(node.inputs.size());
  {
    const Trace::Storage temporary = node.temporary_bytes == AffineSize{}
                                         ? nullptr
                                         : trace_.allocate_storage(node.temporary_bytes, node.temporary_category);
    for (Trace::Storage& gradient : gradients) {
      if (node.backward == BackwardKind::pass_through) gradient = node.incoming_gradient;
      if (node.backward == BackwardKind::elementwise) gradient = allocate_tensor(node.count, node.type).storage;
    }
    if (node.backward == BackwardKind::precomputed) gradients.assign(node.saved.begin(), node.saved.end());
    // A recomputed tensor is freed after its use, before the engine casts the gradients.
    if (node.backward == BackwardKind::elementwise && node.is_checkpointed) node.saved.clear();
    for (std::size_t k = 0; k < gradients.size(); ++k) {
      const GradientNode::Input& input = node.inputs[k];
      const bool has_input_layout = input.count == node.count && input.type == node.type;
      if (gradients[k] && (has_input_layout || node.backward == BackwardKind::precomputed)) continue;
      gradients[k] = allocate_tensor(input.count, input.type,
                                     input.node->is_parameter ? MemoryCategory::gradients : MemoryCategory::activations)
                         .storage;
    }
  }
  node.incoming_gradient.reset();
  node.view_gradients.clear();
  node.saved.clear();
  for (std::size_t k = 0; k < gradients.size(); ++k) accumulate_gradient(*node.inputs[k].node, std::move(gradients[k]));
}

void Autograd::accumulate_gradient(GradientNode& node, Trace::Storage gradient) {
  if (!node.incoming_gradient) {
    node.incoming_gradient = std::move(gradient);
  } else if (node.backward == BackwardKind::gather_views) {
    node.view_gradients.push_back(std::move(gradient));
  } else {
    node.incoming_gradient =
        allocate_tensor(node.count, node.type,
                        node.is_parameter ? MemoryCategory::gradients : MemoryCategory::activations)
            .storage;
  }
  if (node.is_parameter && --node.consumer_count == 0) {
    node.gradient = std::move(node.incoming_gradient);
    if (node.gradient_hook) node.gradient_hook(node.gradient);
  }
}

}  // namespace gpucheck::torch
