#include "workload/memory/training_loop.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "workload/memory/parameter_storage.hpp"

namespace gpucheck {
namespace {

using AllocationIndexes = std::vector<std::int32_t>;  // Into `Trace::allocations`.

// FSDP2 allocates the outputs of its collectives on their own streams, so they do not share blocks with activations.
constexpr std::int32_t all_gather_stream = 1;
constexpr std::int32_t reduce_scatter_stream = 2;

constexpr std::int32_t no_allocation = -1;

/// An FSDP unit, whose weights are all-gathered and whose gradients are reduce-scattered together: the weights of one
/// block, or all weights outside the blocks.
struct ShardGroup {
  std::vector<std::size_t> parameters;
  std::vector<AffineSize> weight_sizes;  // The unsharded bytes of each of `parameters`.
  AffineSize bytes, gradient_bytes;
  AllocationIndexes unsharded_weights;
  Trace::Storage all_gather_buffer, sharded_gradients;
};

class LoopTracer {
 public:
  LoopTracer(const RecordedPass& pass, const TrainingConfig& training_config, const TrainingLoop& loop, Trace& trace)
      : pass_{pass},
        training_config_{training_config},
        loop_{loop},
        sharding_{loop.rank_count > 1 ? training_config.sharding : Sharding::none},
        trace_{trace},
        groups_(pass.summary.block_count + 1),
        gradients_(pass.parameters.size(), no_allocation) {
    for (const Allocation& allocation : pass.resident_allocations) trace_.add_allocation(allocation);
    for (std::size_t index = 0; index < pass.parameters.size(); ++index) add_parameter(index);
    if (loop.rank_count > 1 && sharding_ < Sharding::zero2) allocate_buckets();
    if (sharding_ == Sharding::zero1) partition_optimizer_state();
  }

  void trace_steps() {
    reserve_trace();
    if (!loop_.includes_first_step) allocate_optimizer_state();
    for (int step = 0; step < count_steps(); ++step) {
      for (int micro_batch = loop_.accumulates_gradients ? 0 : 1; micro_batch < 2; ++micro_batch) replay_pass();
      trace_.begin_phase(StepPhase::optimizer);
      if (step == 0 && loop_.includes_first_step) allocate_optimizer_state();
      // The foreach implementation allocates the square roots of all second moments at once.
      if (training_config_.optimizer == Optimizer::adamw) allocate_optimizer_temporaries();
      for (std::int32_t& gradient : gradients_) free_allocation(gradient);
      for (ShardGroup& group : groups_) group.sharded_gradients.reset();
    }
  }

 private:
  void reserve_trace() {
    constexpr std::size_t max_allocations_per_parameter = 8;
    const std::size_t pass_count = count_steps() * std::size_t{loop_.accumulates_gradients ? 2U : 1U};
    const std::size_t count =
        pass_count * (pass_.allocations.size() + max_allocations_per_parameter * pass_.parameters.size());
    trace_.allocations.reserve(count);
    trace_.events.reserve(2 * count);
  }

  /// The peak is reached in the second step. Fragmentation grows for longer, because kept outputs pin other segments
  /// in each step: a batch size that passes two steps can run out of memory in the third to the fifth.
  [[nodiscard]] int count_steps() const {
    constexpr int fragmentation_step_count = 6;
    if (loop_.includes_first_step) return fragmentation_step_count;
    return loop_.keeps_outputs ? 2 : 1;
  }

  [[nodiscard]] AffineSize get_unsharded_bytes(const PassParameter& parameter) const {
    return {get_compute_storage(parameter, training_config_).get_total_bytes()};
  }

  /// Allocates one of `shard_count` shards of a tensor for the entire loop.
  void allocate_persistent_tensor(const TensorStorage& storage, int shard_count, MemoryCategory category) {
    for (const Index bytes : {storage.value_bytes, storage.scale_bytes}) {
      if (bytes > 0) trace_.add_allocation({AffineSize{bytes} / shard_count, category});
    }
  }

  void add_parameter(std::size_t index) {
    const PassParameter parameter =
        pad_for_fsdp(pass_.parameters[index], sharding_ == Sharding::fsdp ? loop_.rank_count : 1);
    const TensorStorage storage = get_persistent_storage(parameter, training_config_, loop_.rank_count);
    allocate_persistent_tensor(storage, sharding_ == Sharding::fsdp ? loop_.rank_count : 1, MemoryCategory::weights);
    ShardGroup& group = groups_.at(parameter.block.value_or(pass_.summary.block_count));
    group.parameters.push_back(index);
    group.bytes.fixed += group.weight_sizes.emplace_back(get_unsharded_bytes(parameter)).fixed;
    if (!parameter.is_trainable) return;
    group.gradient_bytes.fixed += storage.value_bytes;
    optimized_parameters_.push_back(parameter);
  }

  void allocate_buckets() {
    Index pending_bytes = 0;
    for (std::size_t k = optimized_parameters_.size(); k-- > 0;) {
      pending_bytes += get_unsharded_bytes(optimized_parameters_[k]).fixed;
      if (pending_bytes >= ddp_bucket_bytes || k == 0)
        allocate_persistent_tensor({std::exchange(pending_bytes, 0)}, 1, MemoryCategory::buckets);
    }
  }

  /// ZeroRedundancyOptimizer assigns entire tensors, largest first, each to the rank with the fewest elements. Keeps
  /// the largest partition.
  void partition_optimizer_state() {
    if (optimized_parameters_.empty()) return;
    std::ranges::sort(optimized_parameters_, std::greater{}, &PassParameter::element_count);
    std::multimap<Index, std::vector<PassParameter>> partitions;
    while (partitions.size() < std::min<std::size_t>(loop_.rank_count, optimized_parameters_.size()))
      partitions.emplace(0, std::vector<PassParameter>{});
    for (const PassParameter& parameter : optimized_parameters_) {
      auto smallest_partition = partitions.extract(partitions.begin());
      smallest_partition.key() += parameter.element_count;
      smallest_partition.mapped().push_back(parameter);
      partitions.insert(std::move(smallest_partition));
    }
    optimized_parameters_ = partitions.rbegin()->second;
  }

  [[nodiscard]] int count_optimizer_shards() const { return sharding_ > Sharding::zero1 ? loop_.rank_count : 1; }

  void allocate_optimizer_temporaries() {
    AllocationIndexes temporaries;
    for (const PassParameter& parameter : optimized_parameters_) {
      const AffineSize bytes{get_moment_storage(parameter, training_config_, loop_.rank_count).value_bytes};
      temporaries.push_back(trace_.add_allocation({bytes / count_optimizer_shards(), MemoryCategory::optimizer}));
    }
    free_allocations(temporaries);
  }

  void allocate_optimizer_state() {
    constexpr TensorStorage step_counter{4};
    for (const PassParameter& parameter : optimized_parameters_) {
      if (training_config_.optimizer == Optimizer::adamw_fused)
        allocate_persistent_tensor(step_counter, 1, MemoryCategory::optimizer);
      const TensorStorage moment = get_moment_storage(parameter, training_config_, loop_.rank_count);
      for (int k = 0; k < training_config_.count_states_per_weight(); ++k)
        allocate_persistent_tensor(moment, count_optimizer_shards(), MemoryCategory::optimizer);
    }
  }

  void replay_pass() {
    first_allocation_ = static_cast<std::int32_t>(trace_.allocations.size());
    trace_.allocations.insert(trace_.allocations.end(), pass_.allocations.begin(), pass_.allocations.end());
    live_allocations_.assign(pass_.allocations.size(), no_allocation);
    trace_.begin_phase(StepPhase::forward);
    all_gather_weights(groups_.back());
    for (const PassEvent& event : loop_.is_peak_only ? pass_.get_peak_events() : pass_.events) replay_event(event);
    reduce_scatter_gradients(groups_.back());
    reduce_scatter_buffer_.reset();
    free_allocations(live_allocations_);
  }

  void free_allocation(std::int32_t& allocation) {
    if (allocation != no_allocation) trace_.add_event(std::exchange(allocation, no_allocation), true);
  }

  void free_allocations(AllocationIndexes& allocations) {
    for (std::int32_t& allocation : allocations) free_allocation(allocation);
    allocations.clear();
  }

  void replay_event(const PassEvent& event) {
    using enum PassEvent::Kind;
    switch (event.kind) {
      case allocate:
        live_allocations_.at(event.index) = first_allocation_ + event.index;
        trace_.add_event(first_allocation_ + event.index, false);
        break;
      case deallocate:
        free_allocation(live_allocations_.at(event.index));
        break;
      case store_gradient:
        store_parameter_gradient(event.parameter, live_allocations_.at(event.index));
        break;
      case begin_block_forward:
        all_gather_weights(groups_.at(event.index));
        break;
      case end_block_forward:
        free_allocations(groups_.at(event.index).unsharded_weights);
        break;
      case begin_block_backward:
        all_gather_weights(groups_.at(event.index));
        last_all_gather_buffer_.reset();
        if (event.index > 0) start_all_gather(groups_[event.index - 1]);
        break;
      case end_block_backward:
        reduce_scatter_gradients(groups_.at(event.index));
        break;
      case end_forward:
        last_all_gather_buffer_.reset();
        if (loop_.keeps_outputs) keep_outputs();
        trace_.begin_phase(StepPhase::backward);
        break;
    }
  }

  /// If the parameter already has a gradient, autograd adds `gradient` to it in place and frees `gradient`.
  void store_parameter_gradient(std::size_t parameter, std::int32_t& allocation) {
    if (allocation == no_allocation) return;  // The gradient is a view of another parameter's gradient.
    trace_.allocations[allocation].category = MemoryCategory::gradients;
    if (gradients_.at(parameter) != no_allocation) return free_allocation(allocation);
    gradients_[parameter] = std::exchange(allocation, no_allocation);
  }

  /// Frees the previous outputs, and takes ownership of the current ones from the pass.
  void keep_outputs() {
    free_allocations(outputs_);
    for (const std::int32_t index : pass_.outputs)
      outputs_.push_back(std::exchange(live_allocations_.at(index), no_allocation));
  }

  void start_all_gather(ShardGroup& group) {
    if (sharding_ == Sharding::fsdp && !group.all_gather_buffer)
      group.all_gather_buffer = trace_.allocate_storage(group.bytes, MemoryCategory::weights, all_gather_stream);
  }

  /// FSDP all-gathers into one buffer and copies each weight out. The buffer is freed after the next group's
  /// all-gather.
  void all_gather_weights(ShardGroup& group) {
    if (sharding_ != Sharding::fsdp || !group.unsharded_weights.empty()) return;
    start_all_gather(group);
    for (const AffineSize bytes : group.weight_sizes)
      group.unsharded_weights.push_back(trace_.add_allocation({bytes, MemoryCategory::weights}));
    last_all_gather_buffer_ = std::move(group.all_gather_buffer);
  }

  /// Copies the gradients into one buffer, which is freed at the next reduce-scatter. Each rank keeps its shard.
  void reduce_scatter_gradients(ShardGroup& group) {
    if (sharding_ < Sharding::zero2) return;
    free_allocations(group.unsharded_weights);
    reduce_scatter_buffer_.reset();
    if (group.gradient_bytes.fixed == 0) return;
    reduce_scatter_buffer_ = trace_.allocate_storage(group.gradient_bytes, MemoryCategory::gradients);
    for (const std::size_t index : group.parameters) free_allocation(gradients_[index]);
    group.sharded_gradients =
        trace_.allocate_storage(group.gradient_bytes / loop_.rank_count, MemoryCategory::gradients,
                                sharding_ == Sharding::fsdp ? reduce_scatter_stream : 0);
  }

  const RecordedPass& pass_;
  TrainingConfig training_config_;
  TrainingLoop loop_;
  Sharding sharding_;
  Trace& trace_;
  std::vector<ShardGroup> groups_;
  std::vector<PassParameter>
      optimized_parameters_;     // The trainable parameters, or under ZeRO-1 this rank's part of them.
  AllocationIndexes gradients_;  // By parameter.
  AllocationIndexes outputs_;
  /// For each allocation of the pass, its index in the trace while the pass owns it.
  AllocationIndexes live_allocations_;
  std::int32_t first_allocation_ = 0;  // The index in the trace of the current pass's first allocation.
  Trace::Storage last_all_gather_buffer_, reduce_scatter_buffer_;
};

}  // namespace

Trace trace_training_loop(const RecordedPass& pass, const TrainingConfig& training_config, const TrainingLoop& loop) {
  Trace trace;
  LoopTracer{pass, training_config, loop, trace}.trace_steps();
  return trace;
}

}  // namespace gpucheck
