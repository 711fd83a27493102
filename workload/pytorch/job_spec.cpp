#include "workload/pytorch/job_spec.hpp"

#include "workload/pytorch/lora_adapter.hpp"
#include "workload/training/model/model.hpp"

namespace gpucheck {

ConfigJson make_job_spec(const BatchRequest& request, const Workload& workload) {
  const TrainingConfig& training_config = workload.training_config;
  ConfigJson spec{{"trust_remote_code", request.trusts_remote_code},
                  {"precision", training_config.precision},
                  {"attention", training_config.attention},
                  {"checkpointing", training_config.checkpointing},
                  {"packed", workload.is_packed},
                  {"disables_kv_cache", workload.disables_kv_cache},
                  {"fused_loss", training_config.has_fused_loss},
                  {"lora_rank", training_config.lora_rank},
                  {"lora_targets", training_config.lora_targets},
                  {"lora_dropout", training_config.lora_dropout.value_or(0)}};
  spec["config"] = request.config;
  if (workload.seq_len) spec["seq_len"] = *workload.seq_len;
  if (workload.image_size) spec["image_size"] = *workload.image_size;
  if (training_config.quantization != Quantization::none) spec["quantize"] = training_config.quantization;
  // Without its directory, Python cannot find the model's own code, even by mistake.
  if (const auto config_file = find_model_config_file(workload.model); config_file && request.trusts_remote_code)
    spec["model_directory"] = fs::absolute(*config_file).parent_path().string();
  if (const auto adapter = load_lora_adapter(workload.model); adapter && !adapter->is_plain())
    spec["adapter_config"] = adapter->make_config(training_config);
  return spec;
}

}  // namespace gpucheck
