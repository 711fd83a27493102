// Reads the LoRA settings in the adapter_config.json of peft.
#pragma once

#include "workload/training/model/config.hpp"

namespace gpucheck {

class LoraAdapter {
 public:
  /// Throws UsageError if `config` is malformed, or is for another method than LoRA.
  explicit LoraAdapter(ConfigJson config);

  /// Sets the LoRA options of `training_config` that the user has not set.
  void apply_defaults(TrainingConfig& training_config) const;
  /// Returns false if "target_modules" is a regular expression, or null for peft's default.
  [[nodiscard]] bool has_target_list() const { return has_target_list_; }
  /// Returns true if a rank, a list of target modules and a dropout rate determine the adapter's memory.
  [[nodiscard]] bool is_plain() const { return list_extra_keys().empty(); }
  /// Returns the keys for which `is_plain` is false.
  [[nodiscard]] std::vector<std::string> list_extra_keys() const;
  /// Returns the adapter's config with the LoRA options of `training_config`.
  [[nodiscard]] ConfigJson make_config(const TrainingConfig& training_config) const;

 private:
  ConfigJson config_;
  Index rank_ = 0;
  std::vector<std::string> targets_;
  double dropout_ = 0;
  bool has_target_list_ = false;
};

/// Applies the defaults of `adapter` to the parsed options, then replaces an explicit `all-linear` with an empty list.
/// `all-linear` stays explicit if the adapter has no target list, because an empty list then selects the adapter's own
/// targets.
void resolve_lora_options(const std::optional<LoraAdapter>& adapter, TrainingConfig& training_config);

/// Returns nullopt unless `model`, the value of --model, names an adapter. Throws UsageError.
[[nodiscard]] std::optional<LoraAdapter> load_lora_adapter(const std::string& model);

}  // namespace gpucheck
