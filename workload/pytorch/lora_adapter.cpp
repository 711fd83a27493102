#include "workload/pytorch/lora_adapter.hpp"

#include <set>

#include "diagnosis/secrets.hpp"
#include "workload/model_location.hpp"
#include "workload/training/model/lora_targets.hpp"
#include "workload/training/model/model.hpp"

namespace gpucheck {
namespace {

bool has_explicit_all_linear(const TrainingConfig& training_config) {
  return training_config.lora_targets.size() == 1 && training_config.lora_targets.front() == all_linear_targets;
}

}  // namespace

LoraAdapter::LoraAdapter(ConfigJson config) : config_(std::move(config)) {
  constexpr Index default_rank = 8;
  const Workload unused_workload;
  const ModelConfig reader{config_, unused_workload};
  if (const std::string method = reader.get_string("peft_type", "LORA"); method != "LORA")
    throw UsageError{fmt::format("\"peft_type\" is {}, but only LORA is supported", make_excerpt(method, 40))};
  rank_ = reader.get_integer("r", default_rank, max_lora_rank);
  if (reader.get_probability("lora_dropout", 0) > 0) dropout_ = config_["lora_dropout"];
  if (const ConfigJson& targets = config_["target_modules"]; targets.is_string()) {
    has_target_list_ = targets.get_ref<const std::string&>() == all_linear_targets;
  } else {
    targets_ = reader.get_string_list("target_modules");
    has_target_list_ = !targets_.empty();
  }
}

void LoraAdapter::apply_defaults(TrainingConfig& training_config) const {
  if (training_config.lora_rank == 0) training_config.lora_rank = rank_;
  if (training_config.lora_targets.empty()) training_config.lora_targets = targets_;
  if (!training_config.lora_dropout) training_config.lora_dropout = dropout_;
}

std::vector<std::string> LoraAdapter::list_extra_keys() const {
  // Any other key may add memory, including those that a later release of peft introduces.
  // clang-format off
  static const std::set<std::string_view> plain_keys{
      "alpha_pattern", "auto_mapping", "base_model_name_or_path", "fan_in_fan_out", "inference_mode",
      "init_lora_weights", "lora_alpha", "lora_dropout", "megatron_core", "peft_type", "peft_version",
      "qalora_group_size", "r", "revision", "target_modules", "use_rslora"};
  // clang-format on
  std::vector<std::string> keys;
  if (!has_target_list_) keys.emplace_back("target_modules");
  for (const auto& [key, value] : config_.items()) {
    const bool is_disabled = value.empty() || value == false || value == "none";
    // For other tasks, peft also trains the model's head.
    const bool is_plain_task = key == "task_type" && (value == "CAUSAL_LM" || value == "SEQ_2_SEQ_LM");
    if (!is_disabled && !is_plain_task && !plain_keys.contains(key)) keys.push_back(make_excerpt(key, 40));
  }
  return keys;
}

ConfigJson LoraAdapter::make_config(const TrainingConfig& training_config) const {
  ConfigJson config = config_;
  config["r"] = training_config.lora_rank;
  config["lora_dropout"] = training_config.lora_dropout.value_or(0);
  if (has_explicit_all_linear(training_config) || (has_target_list_ && training_config.lora_targets.empty())) {
    config["target_modules"] = all_linear_targets;
  } else if (!training_config.lora_targets.empty()) {
    config["target_modules"] = training_config.lora_targets;
  }
  return config;
}

void resolve_lora_options(const std::optional<LoraAdapter>& adapter, TrainingConfig& training_config) {
  if (adapter) adapter->apply_defaults(training_config);
  if (has_explicit_all_linear(training_config) && (!adapter || adapter->has_target_list()))
    training_config.lora_targets.clear();
}

std::optional<LoraAdapter> load_lora_adapter(const std::string& model) {
  const std::optional<Json> config = find_model_config_file(model) ? locate_model(model).adapter_config : std::nullopt;
  if (!config) return std::nullopt;
  try {
    return LoraAdapter{ConfigJson(*config)};
  } catch (const UsageError& error) {
    throw UsageError{fmt::format("--model {}: adapter_config.json: {}", model, error.what())};
  }
}

}  // namespace gpucheck
