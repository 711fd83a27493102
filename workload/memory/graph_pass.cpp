#include "workload/memory/graph_pass.hpp"

#include <algorithm>
#include <utility>

#include "workload/memory/block_repetition.hpp"
#include "workload/memory/torch_model.hpp"
#include "workload/training/model/lora_targets.hpp"
#include "workload/training/model/model.hpp"

namespace gpucheck {
namespace {

ModelSummary summarize_graph(const Graph& graph, const TrainingConfig& training_config) {
  const bool has_blocks = !graph.blocks.empty();
  std::vector<std::string> assumptions;
  if (!training_config.promotes_cached_values && training_config.is_mixed_precision() &&
      graph.returns_kv_cache(training_config.checkpointing))
    assumptions.emplace_back("transformers 5.24 or later, as in the job's Python (otherwise: --program)");
  return {.architecture = graph.architecture,
          .parameter_count = graph.count_parameters(),
          .seq_len = graph.seq_len,
          .image_size = graph.image_size,
          .block_count = static_cast<int>(graph.blocks.size()),
          .has_attention = has_blocks,
          .has_padding_mask = graph.has_padding_mask,
          .returns_kv_cache = graph.returns_kv_cache(training_config.checkpointing),
          .supports_checkpointing = has_blocks,
          .supports_fused_loss = graph.is_causal_lm,
          // An image that consists of one patch cannot be smaller.
          .supports_smaller_images = graph.image_size && graph.nodes[0].shape.rows != 1,
          .lora_targets = list_lora_targets(graph, training_config),
          .assumptions = std::move(assumptions)};
}

class GraphRecorder {
 public:
  GraphRecorder(const Graph& graph, const TrainingConfig& training_config)
      : graph_{graph},
        pass_{.summary = summarize_graph(graph, training_config)},
        torch_{trace_, training_config.is_mixed_precision() ? training_config.get_compute_type() : DataType::fp32},
        model_{graph, training_config, torch_} {}

  RecordedPass record_pass(std::span<const BlockRun> runs) && {
    using enum PassEvent::Kind;
    pass_.resident_allocations = trace_.allocations;
    copied_event_count_ = trace_.events.size();
    for (const torch::Weight& weight : model_.get_weights()) add_parameter(weight);

    std::vector<torch::Tensor> outputs = model_.run_forward([&](std::size_t block, const auto& run_block) {
      const auto index = static_cast<std::int32_t>(block);
      if (std::ranges::any_of(runs, [&](const BlockRun& run) { return run.is_skipped(index); })) return;
      torch_.add_backward_hook([this, index] { add_event({end_block_backward, index}); });
      add_event({begin_block_forward, index});
      run_block();
      add_event({end_block_forward, index});
      torch_.add_backward_hook([this, index] { add_event({begin_block_backward, index}); });
    });
    add_event({end_forward});
    for (const torch::Tensor& output : outputs) {
      if (output.storage) pass_.outputs.push_back(Trace::get_allocation_index(output.storage));
    }
    outputs.erase(outputs.begin(), outputs.end() - 1);
    torch_.run_backward();
    copy_trace_events();
    pass_.allocations = std::move(trace_.allocations);
    categorize_logits(pass_, graph_.get_logits_shape().count_elements());
    for (const BlockRun& run : runs) insert_skipped_blocks(pass_, run);
    return std::move(pass_);
  }

 private:
  void add_parameter(const torch::Weight& weight) {
    const auto index = static_cast<std::int32_t>(pass_.parameters.size());
    PassParameter& parameter = pass_.parameters.emplace_back(PassParameter{
        .element_count = weight.tensor.count.fixed,
        .element_bytes = get_element_size(weight.tensor.type),
        .row_count = std::cmp_less(index, graph_.parameters.size()) ? graph_.parameters[index].shape.rows : 1,
        .kind = weight.kind,
        .is_trainable = weight.tensor.node != nullptr});
    const auto block = std::ranges::upper_bound(graph_.blocks, weight.first_consumer, {}, &Block::end);
    if (block != graph_.blocks.end() && block->begin <= weight.first_consumer)
      parameter.block = static_cast<int>(block - graph_.blocks.begin());
    if (!parameter.is_trainable) return;
    weight.tensor.node->gradient_hook = [this, index](const Trace::Storage& gradient) {
      add_event({PassEvent::Kind::store_gradient, Trace::get_allocation_index(gradient), index});
    };
  }

  void copy_trace_events() {
    for (; copied_event_count_ < trace_.events.size(); ++copied_event_count_) {
      const auto [index, is_deallocation] = trace_.events[copied_event_count_];
      PassEvent& event = pass_.events.emplace_back();
      event.kind = is_deallocation ? PassEvent::Kind::deallocate : PassEvent::Kind::allocate;
      event.index = index;
    }
  }

  void add_event(PassEvent event) {
    copy_trace_events();
    pass_.events.push_back(event);
  }

  const Graph& graph_;
  RecordedPass pass_;
  Trace trace_;
  std::size_t copied_event_count_ = 0;
  torch::Operators torch_;
  torch::TorchModel model_;
};

class GraphPassSource : public PassSource {
 public:
  explicit GraphPassSource(ConfigJson config) : config_(std::move(config)) {}

  std::vector<PassResult> record_passes(std::span<const Workload> workloads) override {
    std::vector<PassResult> results;
    results.reserve(workloads.size());
    for (const Workload& workload : workloads) results.push_back(record_pass(workload));
    return results;
  }

 private:
  [[nodiscard]] PassResult record_pass(const Workload& workload) const {
    try {
      const Model model = build_model(config_, workload);
      RecordedPass pass = record_graph_pass(model.graph, workload.training_config);
      pass.summary.is_head_assumed = model.is_head_assumed;
      return {.pass = std::make_shared<const RecordedPass>(std::move(pass))};
    } catch (const UsageError& error) {
      return {.error = error.what()};
    }
  }

  ConfigJson config_;
};

}  // namespace

RecordedPass record_graph_pass(const Graph& graph, const TrainingConfig& training_config, bool skips_blocks) {
  return GraphRecorder{graph, training_config}.record_pass(skips_blocks ? list_block_runs(graph)
                                                                        : std::vector<BlockRun>{});
}

std::shared_ptr<PassSource> make_graph_pass_source(const ConfigJson& config) {
  return std::make_shared<GraphPassSource>(config);
}

}  // namespace gpucheck
