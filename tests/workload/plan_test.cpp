#include <gmock/gmock.h>

#include "tests/workload/support.hpp"
#include "workload/memory/caching_allocator.hpp"
#include "workload/memory/memory_plan.hpp"

namespace gpucheck {
namespace {

/// Returns the plan's relative error for the `fields` of one row of pytorch_memory.tsv.
double compute_plan_error(const std::vector<std::string_view>& fields) {
  const auto parse_integer = [](std::string_view text) { return parse_number<Index>(text); };
  Workload workload{.model = workload_data_directory / "configs" / fields[0], .seq_len = parse_integer(fields[5])};
  workload.is_packed = fields[8] == "off";
  workload.disables_kv_cache = fields[9] == "off";
  TrainingConfig& training_config = workload.training_config;
  training_config = {parse_enum<TrainingPrecision>(fields[1]), parse_enum<Optimizer>(fields[2]),
                     fields[3] == "eager" ? AttentionKind::eager : AttentionKind::sdpa, fields[4] == "on"};
  TrainingLoop loop{.accumulates_gradients = fields[7] == "accumulation", .keeps_outputs = fields[7] == "kept-outputs"};
  if (const auto variant = split_text(fields[7], "="); variant[0] == "lora") {
    const auto lora_fields = split_text(variant[1], ":");
    training_config.lora_rank = parse_integer(lora_fields.at(0)).value();
    if (const auto targets = split_text(lora_fields.at(1), ","); targets.at(0) != "all-linear") {
      training_config.lora_targets.assign(targets.begin(), targets.end());
    }
    training_config.lora_dropout = parse_number<double>(lora_fields.at(2));
  } else if (variant.size() == 2) {
    training_config.sharding = parse_enum<Sharding>(variant[0]);
    loop.rank_count = parse_integer(variant[1]).value();
  }
  const Graph graph = load_model(workload).graph;
  EXPECT_EQ(graph.count_parameters(), parse_integer(fields[10]));
  const double planned_bytes =
      MemoryPlan{graph, training_config, loop}.compute_peak(parse_integer(fields[6]).value()).tensor_bytes;
  return planned_bytes / static_cast<double>(parse_integer(fields[11]).value()) - 1;
}

TEST(MemoryPlan, MatchesPyTorchPeakMemory) {
  const std::vector<std::string> rows =
      split_nonempty_lines(read_file(workload_data_directory / "pytorch_memory.tsv").value());
  double error_sum = 0;
  double max_error = 0;
  for (const std::string& row : std::span{rows}.subspan(1)) {
    SCOPED_TRACE(row);
    const double error = compute_plan_error(split_text(row, "\t"));
    EXPECT_NEAR(error, 0, 0.02);
    if (std::abs(error) > 0.005) fmt::print("{:+.2f}% {}\n", 100 * error, row);
    error_sum += std::abs(error);
    max_error = std::max(max_error, std::abs(error));
  }
  const double mean = error_sum / static_cast<double>(rows.size() - 1);
  fmt::print("{} rows: mean error {:.2f}%, worst {:.2f}%\n", rows.size() - 1, 100 * mean, 100 * max_error);
  EXPECT_LT(mean, 0.005);
}

TEST(MemoryPlan, LargestBatchIsExactAtEveryBoundary) {
  const MemoryPlan plan{load_model({}).graph, {}};
  for (const Index batch : {1, 2, 3, 37, 1024, 99'999}) {
    EXPECT_EQ(plan.find_max_batch(plan.compute_peak(batch).total_bytes, 1 << 20), batch);
    EXPECT_EQ(plan.find_max_batch(plan.compute_peak(batch).total_bytes - 1, 1 << 20), batch - 1);
  }
  EXPECT_EQ(plan.find_max_batch(80 * GiB, 12), 12);
}

TEST(MemoryPlan, DataParallelismAddsOneCopyOfTheGradients) {
  const Graph graph = load_model({.model = "gpt2"}).graph;
  const MemoryPeak single_rank = MemoryPlan{graph, {}}.compute_peak(4);
  const MemoryPeak data_parallel = MemoryPlan{graph, {}, {.rank_count = 8}}.compute_peak(4);
  EXPECT_EQ(data_parallel.tensor_bytes, single_rank.tensor_bytes);
  EXPECT_EQ(single_rank.get_category_bytes(MemoryCategory::buckets), 0);
  EXPECT_NEAR(data_parallel.get_category_bytes(MemoryCategory::buckets), 4 * graph.count_parameters(), 64 * KiB);
}

TEST(MemoryPlan, EachShardingStageReducesThePeak) {
  const Graph graph = load_model({.model = "llama-8b", .seq_len = 256}).graph;
  std::int64_t previous_bytes = std::numeric_limits<std::int64_t>::max();
  for (const Sharding sharding : {Sharding::none, Sharding::zero1, Sharding::zero2, Sharding::fsdp}) {
    const std::int64_t bytes =
        MemoryPlan{graph, {.sharding = sharding}, {.rank_count = 16}}.compute_peak(1).total_bytes;
    EXPECT_LT(bytes, 0.7 * previous_bytes) << get_enum_name(sharding);
    previous_bytes = bytes;
  }
}

TEST(CachingAllocator, CannotReleasePartiallyUsedSegment) {
  Trace trace;
  static_cast<void>(trace.allocate_storage({100 * MiB}, MemoryCategory::activations));
  const Trace::Storage small_block = trace.allocate_storage({2 * MiB}, MemoryCategory::activations);
  const Trace::Storage large_block = trace.allocate_storage({0, MiB}, MemoryCategory::activations);
  EXPECT_TRUE(replay_allocations(trace, 98, 100 * MiB));
  EXPECT_FALSE(replay_allocations(trace, 99, 199 * MiB));
  EXPECT_TRUE(replay_allocations(trace, 99, 200 * MiB));
}

TEST(CachingAllocator, MergesAdjacentFreeBlocksAndReleasesFreeSegments) {
  Trace trace;
  {
    const std::array blocks{trace.allocate_storage({5 * MiB}, MemoryCategory::activations),
                            trace.allocate_storage({5 * MiB}, MemoryCategory::activations),
                            trace.allocate_storage({512}, MemoryCategory::activations)};
  }
  const Trace::Storage large_block = trace.allocate_storage({0, MiB}, MemoryCategory::activations);
  EXPECT_TRUE(replay_allocations(trace, 22, 22 * MiB));
  EXPECT_FALSE(replay_allocations(trace, 23, 23 * MiB));
  EXPECT_FALSE(replay_allocations(trace, 2, 21 * MiB));
}

}  // namespace
}  // namespace gpucheck
