#include "checks/batch/batch_assumptions.hpp"

#include "workload/pytorch/lora_adapter.hpp"

namespace gpucheck {
namespace {

std::string describe_plan_sources(const BatchRequest& request, int rank_count) {
  const TrainingConfig& config = request.workload.training_config;
  const bool is_traced = request.engine == Engine::pytorch;
  std::vector<std::string_view> modeled_parts;
  if (!is_traced) modeled_parts.emplace_back("forward and backward pass");
  if (config.attention == AttentionKind::flash) modeled_parts.emplace_back("FlashAttention");
  if (config.has_fused_loss) modeled_parts.emplace_back("fused loss");
  if (config.quantization != Quantization::none) modeled_parts.emplace_back("quantization");
  modeled_parts.emplace_back("optimizer");
  constexpr auto sharding_names = std::to_array<std::string_view>({"DDP", "ZeRO-1", "ZeRO-2", "FSDP2"});
  if (rank_count > 1) modeled_parts.push_back(sharding_names.at(static_cast<std::size_t>(config.sharding)));
  return fmt::format("{}a modeled {} and allocator",
                     is_traced ? "a forward and backward pass traced in PyTorch, with " : "",
                     fmt::join(modeled_parts, ", "));
}

std::string_view describe_sample_padding(const Workload& workload, const ModelSummary& model) {
  if (model.has_padding_mask) return "padded samples with an attention mask (otherwise: --packed)";
  return workload.is_packed ? "packed samples with no attention mask" : "full-length samples with no attention mask";
}

bool targets_all_linear_layers(const Workload& workload) {
  if (!workload.training_config.lora_targets.empty()) return false;
  const std::optional<LoraAdapter> adapter = load_lora_adapter(workload.model);
  return !adapter || adapter->has_target_list();
}

}  // namespace

std::vector<std::string> list_batch_assumptions(const BatchRequest& request, const ModelSummary& model,
                                                int rank_count) {
  const TrainingConfig& config = request.workload.training_config;
  std::vector<std::string> assumptions{describe_plan_sources(request, rank_count)};
  if (model.seq_len) {
    assumptions.emplace_back(describe_sample_padding(request.workload, model));
    // The tracer reports the cache only of a causal language model. That of any other model is traced as configured.
    if (model.returns_kv_cache) {
      assumptions.emplace_back("use_cache=True, from the config (otherwise: --no-kv-cache)");
    } else if (request.engine != Engine::pytorch || model.supports_fused_loss || request.workload.disables_kv_cache) {
      assumptions.emplace_back("no key-value cache");
    }
  }
  assumptions.insert(assumptions.end(), model.assumptions.begin(), model.assumptions.end());
  if (config.lora_rank > 0) {
    assumptions.push_back(fmt::format("LoRA targets {}{}",
                                      targets_all_linear_layers(request.workload) ? "all-linear: " : "",
                                      fmt::join(model.lora_targets, ", ")));
    assumptions.push_back(fmt::format("fp32 adapters with dropout {}", config.lora_dropout.value_or(0)));
  }
  if (config.quantization != Quantization::none) {
    assumptions.push_back(
        fmt::format("bitsandbytes {} in nn.Linear layers only, with fp32 scales", get_enum_name(config.quantization)));
  }
  if (config.optimizer == Optimizer::adamw_8bit)
    assumptions.emplace_back("the 8-bit AdamW of bitsandbytes, with fp32 state for embeddings");
  if (request.allocator.has_expandable_segments)
    assumptions.emplace_back("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in the job's environment");
  if (request.discards_outputs) assumptions.emplace_back("a training loop that keeps only the loss of each step");
  assumptions.push_back(fmt::format("{}, no torch.compile, and no second model or evaluation",
                                    config.has_fused_loss ? "a chunked loss like Liger's" : "the model's own loss"));
  return assumptions;
}

}  // namespace gpucheck
