#include "workload/memory/block_repetition.hpp"

#include <gmock/gmock.h>

#include "workload/memory/graph_pass.hpp"
#include "workload/memory/memory_plan.hpp"
#include "workload/training/model/model.hpp"

namespace gpucheck {
namespace {

struct RepetitionCase {
  std::string config;
  std::string lora_target;
  std::size_t expected_run_count = 1;
};

const std::vector<RepetitionCase> repetition_cases{
    {R"({"model_type": "llama", "num_hidden_layers": 9, "num_key_value_heads": 8})", "lm_head"},
    {R"({"model_type": "llama", "num_hidden_layers": 6, "vocab_size": 8, "output_hidden_states": true})", "v_proj"},
    {R"({"model_type": "qwen3", "num_hidden_layers": 15, "use_sliding_window": true, "sliding_window": 16,
         "max_window_layers": 7, "vocab_size": 8})",
     "down_proj", 2},
    {R"({"model_type": "gpt2", "n_layer": 8, "scale_attn_by_inverse_layer_idx": true})", "c_attn"},
    {R"({"model_type": "bart", "encoder_layers": 7, "decoder_layers": 8})", "encoder_attn.k_proj", 2},
    {R"({"model_type": "bert", "num_hidden_layers": 8, "output_hidden_states": true})", "query"},
    {R"({"model_type": "vit", "num_hidden_layers": 8})", "q_proj"},
};

std::vector<TrainingConfig> list_repetition_configs(const std::string& lora_target) {
  return {{.precision = TrainingPrecision::bf16_mixed, .optimizer = Optimizer::sgd},
          {.attention = AttentionKind::eager, .checkpointing = true},
          {.precision = TrainingPrecision::bf16_mixed, .checkpointing = true, .lora_rank = 4},
          {.precision = TrainingPrecision::bf16,
           .lora_rank = 4,
           .lora_targets = {lora_target},
           .quantization = Quantization::int8}};
}

/// Sorts each sequence of deallocations, whose order affects neither the peak nor the allocator.
std::vector<std::tuple<PassEvent::Kind, int, int>> normalize_pass_events(const RecordedPass& pass) {
  std::vector<std::tuple<PassEvent::Kind, int, int>> events;
  std::ptrdiff_t sequence_begin = 0;
  for (const auto [kind, index, parameter] : pass.events) {
    if (kind != PassEvent::Kind::deallocate) std::sort(events.begin() + sequence_begin, events.end());
    events.emplace_back(kind, index, parameter);
    if (kind != PassEvent::Kind::deallocate) sequence_begin = std::ssize(events);
  }
  std::sort(events.begin() + sequence_begin, events.end());
  return events;
}

void expect_equal_passes(const RecordedPass& repeated, const RecordedPass& simulated) {
  EXPECT_TRUE(normalize_pass_events(repeated) == normalize_pass_events(simulated));
  EXPECT_TRUE(std::ranges::equal(repeated.allocations, simulated.allocations, [](const auto& a, const auto& b) {
    return a.bytes == b.bytes && a.category == b.category;
  }));
  EXPECT_EQ(std::set(repeated.outputs.begin(), repeated.outputs.end()),
            std::set(simulated.outputs.begin(), simulated.outputs.end()));
}

void expect_equal_peaks(const RecordedPass& pass, TrainingConfig training_config) {
  for (const Sharding sharding : {Sharding::none, Sharding::fsdp}) {
    training_config.sharding = sharding;
    TrainingLoop loop{.rank_count = 64, .accumulates_gradients = sharding == Sharding::fsdp};
    const MemoryPlan full_plan{trace_training_loop(pass, training_config, loop)};
    loop.is_peak_only = true;
    const MemoryPlan peak_plan{trace_training_loop(pass, training_config, loop)};
    for (const Index batch : {1, 1000}) {
      const MemoryPeak expected = full_plan.compute_peak(batch);
      const MemoryPeak actual = peak_plan.compute_peak(batch);
      EXPECT_EQ(std::tie(actual.tensor_bytes, actual.bytes_by_category, actual.phase),
                std::tie(expected.tensor_bytes, expected.bytes_by_category, expected.phase));
    }
  }
}

TEST(BlockRepetition, EqualsSimulationOfAllBlocks) {
  for (const auto& [config, lora_target, expected_run_count] : repetition_cases) {
    for (const TrainingConfig& training_config : list_repetition_configs(lora_target)) {
      SCOPED_TRACE(fmt::format("{} checkpointing={} lora_rank={}", config, training_config.checkpointing,
                               training_config.lora_rank));
      const Graph graph =
          build_model(ConfigJson::parse(config), {.model = "case", .training_config = training_config}).graph;
      EXPECT_EQ(list_block_runs(graph).size(), expected_run_count);
      const RecordedPass repeated = record_graph_pass(graph, training_config);
      expect_equal_passes(repeated, record_graph_pass(graph, training_config, /*skips_blocks=*/false));
      expect_equal_peaks(repeated, training_config);
    }
  }
}

TEST(BlockRepetition, PeakEventsOmitMostOfACheckpointedPass) {
  const Workload workload{.model = "llama-8b", .training_config = {.checkpointing = true}};
  const RecordedPass pass = record_graph_pass(load_model(workload).graph, workload.training_config);
  EXPECT_LT(3 * pass.get_peak_events().size(), pass.events.size());
}

}  // namespace
}  // namespace gpucheck
