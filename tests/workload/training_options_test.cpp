// The modeled training options: quantized weights, 8-bit optimizer state, fused loss, FlashAttention and allocator
// settings.
#include <gmock/gmock.h>

#include <random>

#include "base/units.hpp"
#include "workload/memory/graph_pass.hpp"
#include "workload/memory/memory_plan.hpp"
#include "workload/training/model/model.hpp"

namespace gpucheck {
namespace {

constexpr AllocatorConfig expandable_segments{.has_expandable_segments = true};

/// Returns a pass without events, whose only block has `parameters`.
RecordedPass make_parameter_pass(std::vector<PassParameter> parameters) {
  return {.summary = {.block_count = 1}, .parameters = std::move(parameters)};
}

std::int64_t get_state_bytes(const PassParameter& parameter, const TrainingConfig& config, MemoryCategory category) {
  return MemoryPlan{trace_training_loop(make_parameter_pass({parameter}), config, {})}
      .compute_peak(1)
      .get_category_bytes(category);
}

TEST(ParameterStorage, QuantizesOnlyFrozenLinearWeights) {
  using enum PassParameter::Kind;
  const auto get_weight_bytes = [](PassParameter::Kind kind, Quantization quantization) {
    const PassParameter weight{.element_count = MiB, .element_bytes = 2, .row_count = 512, .kind = kind};
    return get_state_bytes(weight, {.quantization = quantization}, MemoryCategory::weights);
  };
  EXPECT_EQ(get_weight_bytes(linear, Quantization::none), 2 * MiB);
  EXPECT_EQ(8 * get_weight_bytes(linear, Quantization::nf4), 4.5 * MiB);  // The QLoRA paper's 4.5 bits per weight.
  EXPECT_EQ(get_weight_bytes(linear, Quantization::int8), MiB + 2048);
  EXPECT_EQ(get_weight_bytes(embedding, Quantization::nf4), 2 * MiB);
}

TEST(ParameterStorage, FsdpPadsAnExpertStackToTheRankCount) {
  const RecordedPass pass = make_parameter_pass({{.element_count = 8 * MiB, .element_bytes = 4, .row_count = 8}});
  const auto get_weight_bytes = [&](int rank_count) {
    return MemoryPlan{trace_training_loop(pass, {.sharding = Sharding::fsdp}, {rank_count})}.compute_peak_bytes(1);
  };
  constexpr std::int64_t expert_bytes = 4 * MiB;
  // The shard, the all-gather buffer and the unsharded weight.
  EXPECT_EQ(get_weight_bytes(8), (1 + 8 + 8) * expert_bytes);
  EXPECT_EQ(get_weight_bytes(7), (2 + 14 + 14) * expert_bytes);
  EXPECT_EQ(get_weight_bytes(16), (1 + 16 + 16) * expert_bytes);
}

TEST(ParameterStorage, EightBitOptimizerKeepsFp32ForEmbeddingsAndSmallTensors) {
  using enum PassParameter::Kind;
  const auto get_optimizer_bytes = [](PassParameter::Kind kind, Index count) {
    const PassParameter weight{.element_count = count, .element_bytes = 2, .kind = kind, .is_trainable = true};
    return get_state_bytes(weight, {.optimizer = Optimizer::adamw_8bit}, MemoryCategory::optimizer);
  };
  EXPECT_EQ(get_optimizer_bytes(linear, MiB), 2 * (MiB + MiB / 64));
  EXPECT_EQ(get_optimizer_bytes(embedding, MiB), 8 * MiB);
  EXPECT_EQ(get_optimizer_bytes(other, 2048), 8 * 2048);
}

Graph load_small_llama(Index seq_len) {
  const ConfigJson config = ConfigJson::parse(R"({"model_type": "llama", "hidden_size": 256, "intermediate_size": 512,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 32768})");
  return build_model(config, {.model = "small", .seq_len = seq_len}).graph;
}

TEST(MemoryPlan, FusedLossRemovesTheLogits) {
  constexpr Index batch = 8;
  constexpr Index fp32_logit_bytes = batch * 512 * 32768 * 4;
  const Graph graph = load_small_llama(512);
  const MemoryPeak unfused = MemoryPlan{graph, {.precision = TrainingPrecision::bf16}}.compute_peak(batch);
  // The log-softmax output, its gradient and the gradient of its input.
  EXPECT_EQ(unfused.get_category_bytes(MemoryCategory::logits), 3 * fp32_logit_bytes);
  EXPECT_EQ(unfused.phase, StepPhase::backward);
  const MemoryPeak fused =
      MemoryPlan{graph, {.precision = TrainingPrecision::bf16, .has_fused_loss = true}}.compute_peak(batch);
  EXPECT_LT(fused.total_bytes, unfused.total_bytes - 2.8 * fp32_logit_bytes);
}

TEST(MemoryPlan, ForeachAdamwPeaksInTheOptimizerStepAtShortSequences) {
  const Graph graph = load_small_llama(8);
  EXPECT_EQ(MemoryPlan(graph, {}).compute_peak(1).phase, StepPhase::optimizer);
  EXPECT_EQ(MemoryPlan(graph, {.optimizer = Optimizer::adamw_fused}).compute_peak(1).phase, StepPhase::backward);
}

TEST(MemoryPlan, FlashAttentionIsLinearInThePaddedSequenceLength) {
  const auto get_growth = [](AttentionKind attention) {
    const TrainingConfig config{.precision = TrainingPrecision::bf16, .attention = attention, .has_fused_loss = true};
    return static_cast<double>(MemoryPlan{load_small_llama(16384), config}.compute_peak(4).total_bytes) /
           static_cast<double>(MemoryPlan{load_small_llama(8192), config}.compute_peak(4).total_bytes);
  };
  EXPECT_LE(get_growth(AttentionKind::flash), 2);
  EXPECT_GT(get_growth(AttentionKind::sdpa), 3);
}

TEST(CachingAllocator, DoesNotReuseBlocksAcrossStreams) {
  for (const AllocatorConfig config : {AllocatorConfig{}, expandable_segments}) {
    for (const int stream : {0, 1}) {
      Trace trace;
      static_cast<void>(trace.allocate_storage({40 * MiB}, MemoryCategory::activations));
      static_cast<void>(trace.allocate_storage({40 * MiB}, MemoryCategory::activations, stream));
      EXPECT_EQ(replay_allocations(trace, 1, GiB, config), (stream + 1) * 40 * MiB);
      EXPECT_TRUE(replay_allocations(trace, 1, 40 * MiB, config));
    }
  }
}

TEST(ExpandableSegments, UnmapTheFreePagesAroundAnAllocatedBlock) {
  Trace trace;
  static_cast<void>(trace.allocate_storage({200 * MiB}, MemoryCategory::activations));
  Trace::Storage freed_block = trace.allocate_storage({90 * MiB}, MemoryCategory::activations);
  const Trace::Storage small_block = trace.allocate_storage({2 * MiB}, MemoryCategory::activations);
  freed_block.reset();
  const Trace::Storage large_block = trace.allocate_storage({0, MiB}, MemoryCategory::activations);
  EXPECT_FALSE(replay_allocations(trace, 109, 200 * MiB));
  // The pages below 80 MiB are unmapped, so the large block can extend from 92 MiB to 280 MiB.
  EXPECT_TRUE(replay_allocations(trace, 188, 200 * MiB, expandable_segments));
  EXPECT_FALSE(replay_allocations(trace, 189, 200 * MiB, expandable_segments));
}

TEST(ExpandableSegments, RandomTracesWasteAtMostTwoPagesPerBlock) {
  constexpr std::size_t block_count = 6;
  std::mt19937 generator{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must be reproducible.
  for (int repetition = 0; repetition < 20; ++repetition) {
    Trace trace;
    std::array<Trace::Storage, block_count - 1> storages;
    for (int k = 0; k < 200; ++k) {
      const Index size = std::uniform_int_distribution<Index>{2 * MiB, GiB}(generator);
      storages.at(generator() % storages.size()) = trace.allocate_storage({size}, MemoryCategory::activations);
    }
    const std::int64_t peak_bytes = MemoryPlan{trace}.compute_peak(1).total_bytes;
    EXPECT_FALSE(replay_allocations(trace, 1, peak_bytes - 1, expandable_segments));
    EXPECT_TRUE(replay_allocations(trace, 1, peak_bytes + Index{block_count} * 40 * MiB, expandable_segments));
  }
}

TEST(AllocatorConfig, CudaVariableTakesPrecedence) {
  const auto is_expandable = [](const Environment& environment) {
    return read_allocator_config(environment).has_expandable_segments;
  };
  EXPECT_FALSE(is_expandable({}));
  EXPECT_TRUE(is_expandable({{"PYTORCH_ALLOC_CONF", "max_split_size_mb:64, expandable_segments: True"}}));
  EXPECT_FALSE(is_expandable({{"PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False"}}));
  EXPECT_FALSE(is_expandable(
      {{"PYTORCH_CUDA_ALLOC_CONF", "backend:native"}, {"PYTORCH_ALLOC_CONF", "expandable_segments:True"}}));
}

}  // namespace
}  // namespace gpucheck
