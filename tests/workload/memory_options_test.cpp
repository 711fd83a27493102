#include "workload/memory_options.hpp"

#include <gmock/gmock.h>

#include "base/units.hpp"
#include "workload/memory/graph_pass.hpp"
#include "workload/memory/pass_cache.hpp"

namespace gpucheck {
namespace {

/// Counts the passes of each request, and has no pass with checkpointing if `rejects_checkpointing` is set.
struct CountingPassSource : PassSource {
  ConfigJson config = ConfigJson::parse(R"({"model_type": "llama", "num_hidden_layers": 4})");
  bool rejects_checkpointing = false;
  std::optional<Index> max_batch;
  std::vector<std::size_t> request_sizes;

  std::vector<PassResult> record_passes(std::span<const Workload> workloads) override {
    request_sizes.push_back(workloads.size());
    std::vector<PassResult> results = make_graph_pass_source(config)->record_passes(workloads);
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (max_batch) {
        RecordedPass pass = *results[index].pass;
        pass.summary.max_batch = max_batch;
        results[index].pass = std::make_shared<const RecordedPass>(std::move(pass));
      }
      if (rejects_checkpointing && workloads[index].training_config.checkpointing)
        results[index] = {.error = "unsupported"};
    }
    return results;
  }
};

std::vector<MemoryOption> list_options_from_source(const std::shared_ptr<PassSource>& source,
                                                   const TargetHardware& hardware) {
  const BatchSizePlanner planner{{.workload = {.model = "small"}, .pass_source = std::make_shared<PassCache>(source)},
                                 hardware.rank_count,
                                 hardware.capacity_bytes};
  return MemoryOptionPlanner{planner, hardware, 0}.list_options();
}

TEST(MemoryOptions, NeedOneMoreRequestOfAtMostSixPasses) {
  for (const TargetHardware hardware : {TargetHardware{1, 4 * GiB}, {1, 24 * GiB}, {8, 8 * GiB}, {8, 80 * GiB}}) {
    const auto source = std::make_shared<CountingPassSource>();
    EXPECT_THAT(list_options_from_source(source, hardware), testing::Not(testing::IsEmpty()));
    EXPECT_THAT(source->request_sizes, testing::ElementsAre(1, testing::Le(6)));
  }
}

TEST(BatchSizePlanner, StaysWithinTheValidRangeOfAPass) {
  const auto source = std::make_shared<CountingPassSource>();
  BatchRequest request{.workload = {.model = "small"}, .pass_source = source};
  EXPECT_GT(BatchSizePlanner(request, 1, 800 * GiB).find_max_batch(), 3);
  source->max_batch = 3;
  EXPECT_EQ(BatchSizePlanner(request, 1, 800 * GiB).find_max_batch(), 3);
  request.batch_size = 4;
  EXPECT_THROW(BatchSizePlanner(request, 1, 800 * GiB), UsageError);
}

TEST(MemoryOptions, OmitCombinationsWithoutAPass) {
  const auto source = std::make_shared<CountingPassSource>();
  source->rejects_checkpointing = true;
  const std::vector<MemoryOption> options = list_options_from_source(source, {1, 80 * GiB});
  ASSERT_FALSE(options.empty());
  for (const MemoryOption& option : options) EXPECT_FALSE(option.request.workload.training_config.checkpointing);
}

TEST(MemoryOptions, NeverSuggestBf16WithoutHardwareSupport) {
  const auto options = list_options_from_source(std::make_shared<CountingPassSource>(), {1, 16 * GiB, false});
  ASSERT_FALSE(options.empty());
  for (const MemoryOption& option : options)
    EXPECT_NE(option.request.workload.training_config.get_compute_type(), DataType::bf16);
}

}  // namespace
}  // namespace gpucheck
