// Simulates PyTorch's autograd on tensors that have sizes but no values: the tensors that each operator saves for
// backward, the gradients that it allocates, and when each is freed.
#pragma once

#include <deque>
#include <functional>
#include <memory_resource>
#include <optional>

#include "device/kernels/numbers.hpp"
#include "workload/memory/trace.hpp"

namespace gpucheck::torch {

struct GradientNode;

struct Tensor {
  Trace::Storage storage;  // Shared with its views.
  AffineSize count;
  DataType type = DataType::fp32;
  GradientNode* node = nullptr;  // Null unless it requires a gradient.
};

/// The gradient that an operator's backward produces for each input.
enum class BackwardKind {
  input_shaped,  // A new tensor with the input's shape and type.
  elementwise,   // A new tensor with the output's shape, then reduced and cast to match the input.
  pass_through,  // Like `elementwise`, but reuses the output's gradient.
  gather_views,  // Like `input_shaped`, from one gradient for each view of the output.
  precomputed,   // The saved tensor with the input's index, which the forward pass computed.
};

struct Operator {
  std::vector<Tensor> inputs;
  AffineSize count;
  DataType type;
  std::vector<Tensor> saved = {};
  bool saves_output = false;
  BackwardKind backward = BackwardKind::input_shaped;
  AffineSize temporary_bytes = {};  // Allocated while the operator's backward runs.
  MemoryCategory temporary_category = MemoryCategory::activations;
  Trace::Storage output = {};  // Set for a view or an in-place operator.
};

struct GradientNode {
  struct Input {
    AffineSize count;
    DataType type;
    GradientNode* node;
  };
  std::pmr::vector<Input> inputs;
  AffineSize count;
  DataType type = DataType::fp32;
  BackwardKind backward = BackwardKind::input_shaped;
  AffineSize temporary_bytes;
  MemoryCategory temporary_category = MemoryCategory::activations;
  std::pmr::vector<Trace::Storage> saved;
  bool is_checkpointed = false, needs_recomputation = false;
  Trace::Storage incoming_gradient;
  std::vector<Trace::Storage> view_gradients;  // For `gather_views`, those that arrive after `incoming_gradient`.

  // These apply to a parameter or another leaf, whose node outlives the step.
  bool is_parameter = false;
  int consumer_count = 0;
  Trace::Storage gradient;
  std::function<void(const Trace::Storage&)> gradient_hook = {};  // Called when `gradient` is complete.
};

/// Must outlive every tensor that it allocates.
class Autograd {
 public:
  explicit Autograd(Trace& trace) : trace_{trace} {}

  [[nodiscard]] Tensor allocate_tensor(AffineSize count, DataType type,
                                       MemoryCategory category = MemoryCategory::activations);
  [[nodiscard]] Tensor make_parameter(Index count, DataType type);
  /// Makes `tensor` a leaf, whose gradient stays allocated.
  void require_gradient(Tensor& tensor);
  Tensor run_operator(Operator op);

  /// Runs `segment` without saving tensors. Backward calls `recompute` when it first needs one of them.
  /// PyTorch stops the recomputation at the last saved tensor, so later operators allocate nothing.
  void run_checkpointed_segment(const std::function<void()>& segment, std::function<void()> recompute);
  /// Calls `hook` when backward has processed all operators recorded after this call.
  void add_backward_hook(std::function<void()> hook);
  /// Backpropagates from the last operator's output.
  void run_backward();

 private:
  struct Checkpoint {
    std::size_t begin, end;
    std::function<void()> recompute;
  };
  struct Hook {
    std::size_t position;
    std::function<void()> callback;
  };

  [[nodiscard]] bool is_recomputation_stopped() const { return recomputation_end_ && cursor_ >= *recomputation_end_; }
  void run_node_backward(GradientNode& node);
  void accumulate_gradient(GradientNode& node, Trace::Storage gradient);

  Trace& trace_;
  // Holds the nodes and the storages' control blocks, of which a large model has tens of thousands.
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::deque<GradientNode> parameters_{&arena_}, tape_{&arena_};
  std::vector<Checkpoint> checkpoints_;
  std::vector<Hook> hooks_;
  std::vector<Trace::Storage> input_gradients_;  // Reused by each call of `run_node_backward`.
  bool discards_saved_tensors_ = false;
  std::size_t cursor_ = 0;  // The tape index of the next operator. During recomputation it is before the end.
  std::optional<std::size_t> recomputation_end_;  // The tape index after the last operator that saves a tensor.
};

}  // namespace gpucheck::torch
