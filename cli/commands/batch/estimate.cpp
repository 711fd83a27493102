#include "base/text.hpp"
#include "checks/batch/batch_report.hpp"
#include "checks/batch/batch_section.hpp"
#include "cli/commands/batch/batch_command.hpp"
#include "workload/gpu_capacity.hpp"
#include "workload/reference_model.hpp"

namespace gpucheck {
namespace {

/// A device to estimate for. Without --target-gpu it has no name.
struct EstimateTarget {
  std::optional<std::string> gpu;
  int architecture = 90;
  std::optional<std::int64_t> memory_bytes = {};
};

/// Returns at least one target, in the order of --target-gpu. Throws UsageError if a memory size is needed but unknown.
std::vector<EstimateTarget> list_estimate_targets(const Settings& settings, const BatchOptions& options) {
  constexpr std::int64_t max_memory_bytes = std::int64_t{1} << 43;
  std::vector<EstimateTarget> targets;
  targets.reserve(options.target_gpus.size());
  for (const TargetGpu& gpu : options.target_gpus)
    targets.push_back({gpu.name, gpu.architecture, find_gpu_memory_bytes(gpu.name)});
  if (targets.empty()) targets.emplace_back();
  for (EstimateTarget& target : targets) {
    if (settings.memory_bytes) target.memory_bytes = std::min(*settings.memory_bytes, max_memory_bytes);
    if (target.memory_bytes || (settings.batch.batch_size && targets.size() == 1)) continue;
    throw UsageError{
        target.gpu ? fmt::format("--target-gpu: the memory of '{}' is not known; add --memory", *target.gpu)
                   : "--estimate needs --target-gpu or --memory, or --batch-size to report the memory for that size"};
  }
  return targets;
}

/// The plan of a request for one target.
class TargetPlan {
 public:
  TargetPlan(const BatchRequest& request, const EstimateTarget& target, DeviceKind device, int rank_count)
      : target_{target},
        result_{.rank_count = rank_count, .budget = make_budget(target, device, rank_count)},
        planner_{scale_request(request, target, device), rank_count, result_.budget.get_capacity_or_unlimited()} {
    result_.max_batch = get_planned_batch_size(planner_.get_request(), planner_);
    result_.estimate_reason = fmt::format("nothing was run{}{}", target.gpu ? " on " + *target.gpu : "",
                                          device == DeviceKind::cpu ? "" : ", and the CUDA context's size is assumed");
  }

  [[nodiscard]] std::int64_t get_capacity_bytes() const { return result_.budget.get_capacity_or_unlimited(); }
  [[nodiscard]] BatchReport make_report() const { return make_batch_report(planner_.get_request(), planner_, result_); }
  [[nodiscard]] std::optional<Finding> evaluate_precision() const {
    return evaluate_training_precision(planner_.get_request().workload.training_config, target_.architecture);
  }

  [[nodiscard]] TargetEstimate summarize_estimate() const {
    TargetEstimate estimate{target_.gpu.value_or(""), target_.memory_bytes.value_or(0), planner_.find_max_batch()};
    if (result_.max_batch == 0 || planner_.get_request().workload.model.empty()) return estimate;
    const Recommendation recommendation = planner_.recommend_batch(result_.max_batch, result_.budget.headroom_bytes);
    if (!recommendation.fragmentation_bytes) return estimate;
    estimate.recommended_per_gpu = recommendation.accumulation.per_gpu;
    estimate.accumulation_steps = recommendation.accumulation.step_count;
    return estimate;
  }

 private:
  static MemoryBudget make_budget(const EstimateTarget& target, DeviceKind device, int rank_count) {
    MemoryBudget budget{.is_host_memory = device == DeviceKind::cpu,
                        .supports_bf16 = target.architecture >= min_bf16_architecture};
    if (!budget.is_host_memory)
      budget.context_bytes = estimate_context_bytes(rank_count) + get_cublas_workspace_bytes(target.architecture);
    if (target.memory_bytes) budget.capacity_bytes = *target.memory_bytes - budget.context_bytes;
    return budget;
  }

  static BatchRequest scale_request(BatchRequest request, const EstimateTarget& target, DeviceKind device) {
    if (target.memory_bytes && device == DeviceKind::cuda)
      scale_reference_model(request, {*target.memory_bytes, target.architecture});
    return request;
  }

  EstimateTarget target_;
  BatchSearchResult result_;
  BatchSizePlanner planner_;
};

void add_target_table(const std::vector<TargetPlan>& plans, BatchReport& report) {
  const auto add_row = [&](std::string_view max_batch, std::string_view recommended_batch, std::string_view gpu) {
    report.lines.push_back(fmt::format("  {:>13}  {:>11}  {}", max_batch, recommended_batch, gpu));
  };
  report.lines.emplace_back("that GPU has the least memory; for each --target-gpu:");
  add_row("largest batch", "recommended", "GPU");
  for (const TargetPlan& plan : plans) {
    const TargetEstimate estimate = plan.summarize_estimate();
    report.section["targets"].push_back(estimate);
    add_row(format_integer(estimate.max_per_gpu),
            estimate.recommended_per_gpu ? format_integer(*estimate.recommended_per_gpu) : "-",
            fmt::format("{} ({})", estimate.gpu, format_size(estimate.available_bytes)));
  }
}

}  // namespace

Report estimate_batch_size(const Settings& settings, const BatchOptions& options) {
  const auto start = Clock::now();
  Report report;
  std::vector<TargetPlan> plans;
  for (const EstimateTarget& target : list_estimate_targets(settings, options)) {
    const TargetPlan& plan =
        plans.emplace_back(settings.batch, target, settings.device, options.rank_count.value_or(1));
    if (const auto finding = plan.evaluate_precision()) report.findings.push_back(*finding);
  }
  // The job must run on every target, so the one with the least memory determines the result.
  BatchReport batch_report = std::ranges::min_element(plans, {}, &TargetPlan::get_capacity_bytes)->make_report();
  if (plans.size() > 1) add_target_table(plans, batch_report);
  add_batch_report(std::move(batch_report), report, report.stages.emplace_back(), report.findings);
  finalize_standalone_stage(report, get_elapsed_time(start));
  return report;
}

}  // namespace gpucheck
