#include "workload/memory_options.hpp"

#include <bit>
#include <cmath>
#include <utility>

#include "workload/memory/parameter_storage.hpp"

namespace gpucheck {
namespace {

constexpr int max_gpu_count = 4096;

/// Returns the fewest experts in any stack that `config` shards. On more GPUs than that, FSDP only adds padding.
std::optional<int> count_sharded_experts(const RecordedPass& pass, const TrainingConfig& config) {
  if (config.sharding != Sharding::fsdp) return std::nullopt;
  Index count = max_gpu_count;
  for (const PassParameter& parameter : pass.parameters) {
    if (is_expert_stack(parameter)) count = std::min(count, parameter.row_count);
  }
  return count < max_gpu_count ? std::optional{static_cast<int>(count)} : std::nullopt;
}

/// Returns true if `option` needs fewer GPUs than `earlier` or fits a larger batch; if neither fits, if it is smaller.
bool is_improvement(const MemoryOption& option, const MemoryOption& earlier) {
  constexpr int unlimited = std::numeric_limits<int>::max();
  return option.min_gpu_count.value_or(unlimited) < earlier.min_gpu_count.value_or(unlimited) ||
         option.max_per_gpu > earlier.max_per_gpu || (earlier.max_per_gpu == 0 && option.min_bytes < earlier.min_bytes);
}

Index count_max_layer_parameters(const RecordedPass& pass) {
  std::vector<Index> counts(pass.summary.block_count + 1);
  for (const PassParameter& parameter : pass.parameters)
    counts.at(parameter.block.value_or(pass.summary.block_count)) += parameter.element_count;
  return std::ranges::max(counts);
}

}  // namespace

MemoryOptionPlanner::MemoryOptionPlanner(const BatchSizePlanner& planner, const TargetHardware& hardware,
                                         std::int64_t nccl_bytes)
    : planner_{planner},
      request_{planner.get_request()},
      hardware_{hardware},
      nccl_bytes_{nccl_bytes},
      required_batch_{request_.batch_size.value_or(request_.range.get_first_size())} {}

std::int64_t MemoryOptionPlanner::get_capacity_bytes(int rank_count) const {
  return hardware_.capacity_bytes + (hardware_.rank_count > 1 ? nccl_bytes_ : 0) - (rank_count > 1 ? nccl_bytes_ : 0);
}

MemoryPlan MemoryOptionPlanner::make_peak_plan(const RecordedPass& pass, const Workload& workload,
                                               int rank_count) const {
  const TrainingLoop loop{.rank_count = rank_count,
                          .accumulates_gradients = request_.global_batch.value_or(0) > rank_count * required_batch_,
                          .is_peak_only = true};
  return MemoryPlan{trace_training_loop(pass, workload.training_config, loop)};
}

std::int64_t MemoryOptionPlanner::compute_peak_bytes(const RecordedPass& pass, const Workload& workload,
                                                     int rank_count) const {
  return make_peak_plan(pass, workload, rank_count).compute_peak_bytes(required_batch_);
}

std::optional<int> MemoryOptionPlanner::find_min_gpu_count(const RecordedPass& pass, const Workload& workload) const {
  const TrainingConfig& config = workload.training_config;
  const double state_bytes = estimate_state_bytes(config, pass.summary, 1);
  // On one rank, FSDP's mixed precision needs a different pass, and saves no memory.
  if (!config.gathers_16_bit_weights(2) && state_bytes <= static_cast<double>(get_capacity_bytes(1)) &&
      compute_peak_bytes(pass, workload, 1) <= get_capacity_bytes(1))
    return 1;
  if (config.sharding == Sharding::none) return std::nullopt;
  const auto capacity_bytes = static_cast<double>(get_capacity_bytes(2));
  if (state_bytes > max_gpu_count * capacity_bytes) return std::nullopt;
  const int first_gpu_count = std::max(2, static_cast<int>(std::ceil(state_bytes / capacity_bytes)));
  if (const auto expert_count = count_sharded_experts(pass, config))
    return find_min_gpu_count_for_experts(pass, workload, *expert_count, first_gpu_count);
  // The peak is a maximum of terms `fixed + sharded / gpu_count`, so it is convex in 1 / gpu_count. A line through two
  // counts that do not fit therefore gives a lower bound of the result. The first line passes through the origin.
  double previous_fraction = 0;
  double previous_bytes = 0;
  for (int gpu_count = first_gpu_count;;) {
    const double fraction = 1.0 / gpu_count;
    const auto peak_bytes = static_cast<double>(compute_peak_bytes(pass, workload, gpu_count));
    if (peak_bytes <= capacity_bytes) return gpu_count;
    const double sharded_bytes = (peak_bytes - previous_bytes) / (fraction - previous_fraction);
    const double shard_capacity_bytes = capacity_bytes - (peak_bytes - sharded_bytes * fraction);
    if (shard_capacity_bytes <= 0 || sharded_bytes > max_gpu_count * shard_capacity_bytes || gpu_count == max_gpu_count)
      return std::nullopt;
    gpu_count = std::max(gpu_count + 1, static_cast<int>(std::ceil(sharded_bytes / shard_capacity_bytes)));
    previous_fraction = fraction;
    previous_bytes = peak_bytes;
  }
}

std::optional<int> MemoryOptionPlanner::find_min_gpu_count_for_experts(const RecordedPass& pass,
                                                                       const Workload& workload, int expert_count,
                                                                       int first_gpu_count) const {
  const auto fits_on_gpus = [&](int gpu_count) {
    return compute_peak_bytes(pass, workload, gpu_count) <= get_capacity_bytes(gpu_count);
  };
  if (first_gpu_count > expert_count || !fits_on_gpus(expert_count)) return std::nullopt;
  for (int gpu_count = first_gpu_count; gpu_count < expert_count; ++gpu_count) {
    const bool has_fewer_experts = (expert_count - 1) / gpu_count < (expert_count - 1) / (gpu_count - 1);
    if (has_fewer_experts && fits_on_gpus(gpu_count)) return gpu_count;
  }
  return expert_count;
}

MemoryOption MemoryOptionPlanner::evaluate_combination(const OptionCombination& combination,
                                                       const RecordedPass& pass) const {
  constexpr int gpus_per_node = 8;
  MemoryOption option{.rank_count = combination.rank_count,
                      .min_gpu_count = find_min_gpu_count(pass, combination.workload),
                      .changes_training = combination.changes_training,
                      .request = request_};
  if (const int gpu_count = option.min_gpu_count.value_or(1); gpu_count > option.rank_count) {
    // A job requests a power of two of a node's GPUs, or entire nodes.
    option.rank_count = gpu_count > gpus_per_node ? (gpu_count + gpus_per_node - 1) / gpus_per_node * gpus_per_node
                                                  : static_cast<int>(std::bit_ceil(static_cast<unsigned>(gpu_count)));
  }
  // FSDP's padding of the experts can make a larger count need more memory.
  if (option.min_gpu_count && count_sharded_experts(pass, combination.workload.training_config) &&
      compute_peak_bytes(pass, combination.workload, option.rank_count) > get_capacity_bytes(option.rank_count))
    option.rank_count = *option.min_gpu_count;
  option.request.workload = combination.workload;
  const BatchSizePlanner planner{option.request, option.rank_count, get_capacity_bytes(option.rank_count)};
  const Index first_size = request_.range.get_first_size();
  option.max_per_gpu = planner.find_max_batch();
  const MemoryPeak peak = planner.get_plan().compute_peak(std::max(first_size, option.max_per_gpu));
  option.min_bytes =
      option.max_per_gpu > first_size ? planner.get_plan().compute_peak_bytes(first_size) : peak.total_bytes;
  option.peak_phase = peak.phase;
  std::vector<std::string> options = list_changed_options(request_.workload, combination.workload);
  if (option.rank_count != hardware_.rank_count) options.push_back(fmt::format("--ranks {}", option.rank_count));
  option.options = fmt::format("{}", fmt::join(options, " "));
  return option;
}

PassResult MemoryOptionPlanner::record_pass(const Workload& workload, int rank_count) const {
  return request_.pass_source->record_passes(std::array{get_pass_workload(workload, rank_count)}).at(0);
}

std::vector<MemoryOption> MemoryOptionPlanner::evaluate_optimizers(OptionCombination combination) const {
  const PassResult result = record_pass(combination.workload, combination.rank_count);
  if (!result.pass) return {};
  std::vector<MemoryOption> options{evaluate_combination(combination, *result.pass)};
  TrainingConfig& config = combination.workload.training_config;
  if (config.optimizer == Optimizer::adamw && config.lora_rank == 0 && options[0].peak_phase == StepPhase::optimizer) {
    config.optimizer = Optimizer::adamw_fused;
    options.push_back(evaluate_combination(combination, *result.pass));
  }
  return options;
}

void MemoryOptionPlanner::add_options(const std::vector<OptionCombination>& combinations,
                                      std::vector<MemoryOption>& options) const {
  std::vector<Workload> pass_workloads;
  pass_workloads.reserve(combinations.size());
  for (const OptionCombination& combination : combinations)
    pass_workloads.push_back(get_pass_workload(combination.workload, combination.rank_count));
  static_cast<void>(request_.pass_source->record_passes(pass_workloads));  // Fills the cache with one request.

  for (const OptionCombination& combination : combinations) {
    // The fused optimizer adds headroom even if the largest batch size stays the same, so it follows a listed option.
    bool is_listed = false;
    for (const MemoryOption& option : evaluate_optimizers(combination)) {
      is_listed = is_listed || std::ranges::all_of(options, [&](const MemoryOption& earlier) {
                    return is_improvement(option, earlier);
                  });
      if (is_listed) options.push_back(option);
    }
  }
}

std::vector<MemoryOption> MemoryOptionPlanner::list_options() const {
  std::vector<OptionCombination> combinations =
      list_option_combinations(request_.workload, planner_.get_summary(), hardware_);
  std::vector<MemoryOption> options;
  add_options(combinations, options);
  if (planner_.get_summary().block_count > 0 &&
      std::ranges::all_of(options, [](const MemoryOption& option) { return option.max_per_gpu == 0; })) {
    // The combinations shard only if a lower bound of the state is large, but experts are not quantized, for example.
    std::erase_if(combinations, [](const OptionCombination& combination) {
      return combination.workload.training_config.sharding == Sharding::fsdp;
    });
    for (OptionCombination& combination : combinations) {
      combination.workload.training_config.sharding = Sharding::fsdp;
      combination.rank_count = std::max(2, combination.rank_count);
    }
    add_options(combinations, options);
  }
  std::erase_if(options, [](const MemoryOption& option) { return option.options.empty(); });
  return options;
}

std::optional<std::string> MemoryOptionPlanner::find_pass_error() const {
  for (const auto& combination : list_option_combinations(request_.workload, planner_.get_summary(), hardware_)) {
    if (const PassResult result = record_pass(combination.workload, combination.rank_count); !result.pass)
      return result.error;
  }
  return std::nullopt;
}

std::optional<MemoryLowerBound> MemoryOptionPlanner::compute_lower_bound(
    const std::vector<MemoryOption>& options) const {
  const bool is_sharded = planner_.get_summary().block_count > 0;
  std::vector<Workload> workloads{request_.workload};
  for (const MemoryOption& option : options) workloads.push_back(option.request.workload);
  std::optional<MemoryLowerBound> lower_bound;
  for (Workload& workload : workloads) {
    if (is_sharded) workload.training_config.sharding = Sharding::fsdp;
    const PassResult result = record_pass(workload, is_sharded ? 2 : 1);
    if (!result.pass) continue;
    const std::optional<int> expert_count = count_sharded_experts(*result.pass, workload.training_config);
    const int rank_count = is_sharded ? expert_count.value_or(max_gpu_count) : 1;
    const MemoryPlan plan = make_peak_plan(*result.pass, workload, rank_count);
    const std::int64_t peak_bytes = plan.compute_peak_bytes(required_batch_);
    if (lower_bound && peak_bytes >= lower_bound->peak_bytes) continue;
    lower_bound = {fmt::format("{}", fmt::join(list_changed_options(request_.workload, workload), " ")),
                   peak_bytes,
                   plan.compute_peak_bytes(0),
                   rank_count,
                   expert_count.has_value(),
                   count_max_layer_parameters(*result.pass)};
  }
  return lower_bound;
}

std::optional<std::string> MemoryOptionPlanner::find_replay_options(const MemoryOption& option,
                                                                    std::int64_t headroom_bytes) const {
  if (option.max_per_gpu < required_batch_) return std::nullopt;
  BatchRequest request = option.request;
  const auto passes_replay = [&] {
    const BatchSizePlanner planner{request, option.rank_count, get_capacity_bytes(option.rank_count)};
    return planner.recommend_batch(required_batch_, headroom_bytes).fragmentation_bytes.has_value();
  };
  std::string options;
  if (passes_replay()) return options;
  if (!std::exchange(request.allocator.has_expandable_segments, true)) options += " --expandable-segments";
  if (!std::exchange(request.discards_outputs, true)) options += " --discard-outputs";
  return !options.empty() && passes_replay() ? std::optional{options} : std::nullopt;
}

}  // namespace gpucheck
