#include "workload/batch_size_planner.hpp"

#include "workload/memory/graph_pass.hpp"
#include "workload/memory/pass_cache.hpp"

namespace gpucheck {
namespace {

BatchRequest add_default_pass_source(BatchRequest request) {
  if (!request.pass_source) request.pass_source = std::make_shared<PassCache>(make_graph_pass_source(request.config));
  return request;
}

std::shared_ptr<const RecordedPass> record_requested_pass(const BatchRequest& request, int rank_count) {
  const PassResult result =
      request.pass_source->record_passes(std::array{get_pass_workload(request.workload, rank_count)}).at(0);
  if (!result.pass) throw UsageError{result.error};
  return result.pass;
}

}  // namespace

BatchSizePlanner::BatchSizePlanner(const BatchRequest& request, int rank_count, std::int64_t capacity_bytes)
    : request_{add_default_pass_source(request)},
      rank_count_{rank_count},
      capacity_bytes_{capacity_bytes},
      pass_{record_requested_pass(request_, rank_count)},
      plan_{make_plan({.rank_count = rank_count, .is_peak_only = true})} {
  if (const std::optional<Index> limit = pass_->summary.max_batch) {
    if (request.batch_size.value_or(request.range.get_first_size()) > *limit) {
      throw UsageError{
          fmt::format("the batch size exceeds {}, above which this model's memory cannot be predicted", *limit)};
    }
    request_.range.max_size = std::min(request_.range.max_size, *limit);
  }
  if (request.global_batch &&
      *request.global_batch > rank_count * request.batch_size.value_or(std::max<Index>(1, find_max_batch())))
    plan_ = make_plan({.rank_count = rank_count, .accumulates_gradients = true, .is_peak_only = true});
}

MemoryPlan BatchSizePlanner::make_plan(const TrainingLoop& loop) const {
  return MemoryPlan{trace_training_loop(*pass_, request_.workload.training_config, loop)};
}

Index BatchSizePlanner::find_max_batch() const {
  return request_.range.round_down_batch(plan_.find_max_batch(capacity_bytes_, request_.range.max_size));
}

Recommendation BatchSizePlanner::recommend_batch(Index max_batch, std::int64_t headroom_bytes) const {
  std::array<std::optional<MemoryPlan>, 2> plans;  // Indexed by whether gradients accumulate.
  const auto select_plan = [&](bool accumulates_gradients) -> const MemoryPlan& {
    std::optional<MemoryPlan>& plan = plans[accumulates_gradients];
    if (!plan) {
      plan = make_plan({.rank_count = rank_count_,
                        .accumulates_gradients = accumulates_gradients,
                        .keeps_outputs = !request_.discards_outputs,
                        .includes_first_step = true});
    }
    return *plan;
  };
  return gpucheck::recommend_batch(select_plan, request_, rank_count_, max_batch, capacity_bytes_ - headroom_bytes);
}

}  // namespace gpucheck
