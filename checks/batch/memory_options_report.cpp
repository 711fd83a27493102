#include "checks/batch/memory_options_report.hpp"

#include "base/text.hpp"
#include "workload/gpu_capacity.hpp"

namespace gpucheck {
namespace {

bool is_option_feasible(const MemoryOption& option) { return option.max_per_gpu > 0; }

}  // namespace

MemoryOptionsReport::MemoryOptionsReport(const BatchSizePlanner& planner, const MemoryBudget& budget, int rank_count,
                                         Index batch)
    : budget_{budget},
      rank_count_{rank_count},
      option_planner_{planner,
                      {rank_count, budget.get_capacity_or_unlimited(), budget.supports_bf16},
                      budget.is_host_memory ? 0 : estimate_context_bytes(2) - estimate_context_bytes(1)} {
  try {
    options_ = option_planner_.list_options();
    if (const auto error = option_planner_.find_pass_error())
      lines_.push_back("some options could not be planned: " + *error);
    if (planner.find_max_batch() == 0 && std::ranges::none_of(options_, is_option_feasible)) add_lower_bound(batch);
  } catch (const UsageError& error) {  // The result for the requested workload is still valid.
    lines_.push_back(fmt::format("other options could not be planned: {}", error.what()));
  }
  if (std::ranges::any_of(options_, is_option_feasible)) add_option_table();
}

std::string MemoryOptionsReport::describe_option_fix() const {
  for (const bool needs_more_gpus : {false, true}) {
    for (const MemoryOption& option : options_) {
      if (needs_more_gpus != (option.rank_count > rank_count_)) continue;
      const auto replay_options = option_planner_.find_replay_options(option, budget_.headroom_bytes);
      if (!replay_options) continue;
      return fmt::format("train {}with {}{}, which fits a batch of {}{}", needs_more_gpus ? "on more GPUs " : "",
                         option.options, *replay_options, option.max_per_gpu,
                         option.changes_training ? " but changes the training" : "");
    }
  }
  return fallback_fix_;
}

void MemoryOptionsReport::add_lower_bound(Index batch) {
  const std::optional<MemoryLowerBound> bound = option_planner_.compute_lower_bound(options_);
  if (!bound) return;
  const bool is_sharded = bound->gpu_count > 1;
  const std::int64_t nccl_bytes =
      budget_.is_host_memory ? 0 : estimate_context_bytes(bound->gpu_count) - estimate_context_bytes(rank_count_);
  const std::int64_t capacity_bytes = *budget_.capacity_bytes - nccl_bytes;
  if (bound->peak_bytes <= capacity_bytes) return;
  const std::int64_t context_bytes = budget_.context_bytes + nccl_bytes;
  const std::string required_size = format_size(bound->peak_bytes + context_bytes);
  lines_.push_back(fmt::format("no GPU count suffices: a batch of {} needs {} per GPU{}", format_integer(batch),
                               required_size, is_sharded ? " on " + format_count(bound->gpu_count, "GPU") : ""));
  const auto add_reason = [this](const std::string& reason) { lines_.push_back("  " + reason); };
  if (!bound->options.empty()) add_reason("even with " + bound->options);
  add_reason(fmt::format("activations need {}, and the rest does not depend on the batch size",
                         format_size(bound->peak_bytes - bound->fixed_bytes)));
  add_reason(is_sharded ? fmt::format("FSDP gathers entire layers, of up to {} parameters",
                                      format_integer(bound->max_layer_parameter_count))
                        : "the model has no transformer layers for FSDP to shard");
  if (bound->is_limited_by_experts)
    add_reason(fmt::format("FSDP never splits an expert, so more than {} GPUs only add padding", bound->gpu_count));
  const char* alternative = "tensor or expert parallelism, which gpucheck does not model";
  if (bound->fixed_bytes <= capacity_bytes) alternative = batch > 1 ? "a smaller batch" : "smaller inputs";
  fallback_fix_ = fmt::format("use GPUs with more than {}, or {}", required_size, alternative);
}

void MemoryOptionsReport::add_option_table() {
  lines_.emplace_back("options that fit, least invasive first, from the memory plan:");
  const auto add_row = [this](std::string_view batch, std::string_view gpu_count, std::string_view options) {
    lines_.push_back(fmt::format("  {:>13}  {:>11}  {}", batch, gpu_count, options));
  };
  add_row("largest batch", "fewest GPUs", "options");
  for (const MemoryOption& option : options_) {
    if (is_option_feasible(option))
      add_row(format_integer(option.max_per_gpu), option.min_gpu_count ? format_integer(*option.min_gpu_count) : "-",
              option.options);
  }
}

}  // namespace gpucheck
