// The options that describe a model, its training configuration and the batch sizes to search.
#include "base/text.hpp"
#include "cli/framework/shared_options.hpp"
#include "workload/pytorch/engine_selection.hpp"
#include "workload/training/model/lora_targets.hpp"
#include "workload/training/model/model.hpp"

namespace gpucheck {
namespace {

constexpr int max_global_batch_size = 1 << 30;

BatchRequest& get_batch(CommandLine& line) { return line.get_settings().batch; }
Workload& get_workload(CommandLine& line) { return get_batch(line).workload; }
TrainingConfig& get_training_config(CommandLine& line) { return get_workload(line).training_config; }

using Alias = std::pair<std::string_view, std::string_view>;

/// Parses `name` as an enumerator's name, or as one of the `aliases` that other tools use for such a name.
template <class Enum>
Enum parse_enum_or_alias(std::string_view name, std::initializer_list<Alias> aliases) {
  const auto* const alias = std::ranges::find(aliases, name, &Alias::first);
  return parse_enum<Enum>(alias == aliases.end() ? name : alias->second);
}

void set_optimizer(CommandLine& line, OptionValue name) {
  get_training_config(line).optimizer = parse_enum_or_alias<Optimizer>(name, {{"adamw_torch", "adamw"},
                                                                              {"adamw_torch_fused", "adamw-fused"},
                                                                              {"adamw_8bit", "adamw-8bit"},
                                                                              {"adamw_bnb_8bit", "adamw-8bit"}});
}

void set_attention(CommandLine& line, OptionValue name) {
  get_training_config(line).attention =
      parse_enum_or_alias<AttentionKind>(name, {{"flash_attention_2", "flash"}, {"flash_attention_3", "flash"}});
}

void set_sharding(CommandLine& line, OptionValue name) {
  get_training_config(line).sharding = parse_enum_or_alias<Sharding>(name, {{"zero3", "fsdp"}, {"fsdp2", "fsdp"}});
}

void set_engine(CommandLine& line, OptionValue name) {
  if (name != "auto" && name != "builtin" && name != "pytorch")
    throw UsageError{fmt::format("'{}' is not one of auto, builtin, pytorch", name)};
  get_batch(line).engine = parse_enum<Engine>(name);
}

void set_precision(CommandLine& line, OptionValue name) {
  get_training_config(line).precision =
      parse_enum_or_alias<TrainingPrecision>(name, {{"bfloat16", "bf16"}, {"float32", "fp32"}});
  get_batch(line).has_explicit_precision = true;
}

void set_lora_targets(CommandLine& line, OptionValue list) {
  const std::vector<std::string_view> names = split_option_list(list);
  if (names.empty()) throw UsageError{fmt::format("expected {} or a list of module names", all_linear_targets)};
  get_training_config(line).lora_targets.assign(names.begin(), names.end());
}

void set_lora_dropout(CommandLine& line, OptionValue text) {
  const double rate = parse_number<double>(text).value_or(-1);
  if (!(rate >= 0 && rate < 1)) throw UsageError{fmt::format("'{}' is not a probability below 1, such as 0.05", text)};
  get_training_config(line).lora_dropout = rate;
}

Index parse_batch_size(OptionValue text) { return parse_integer_option(text, 1, max_batch_size); }

}  // namespace

OptionList get_workload_options() {
  // clang-format off
  return {
      {"model", "PRESET|CONFIG.json|DIR|ID",
       "a Hugging Face config, cached hub id or LoRA adapter, or gpt2, bert-base, bart-large, llama-1b, llama-8b, vit-base, resnet-50",
       [](CommandLine& line, OptionValue value) { get_workload(line).model = value; }},
      {"seq-len", "N", "the sequence length in tokens (default: the model's maximum, up to 2048)",
       [](CommandLine& line, OptionValue value) { get_workload(line).seq_len = parse_integer_option(value, 1, max_seq_len); }},
      {"image-size", "N", "the image height and width in pixels (default: the config's, or 224)",
       [](CommandLine& line, OptionValue value) { get_workload(line).image_size = parse_integer_option(value, 1, max_image_size); }},
      {"precision", "NAME", "fp32 (default), tf32, bf16 (weights too), bf16-mixed or fp16-mixed (autocast)", set_precision},
      {"optimizer", "NAME", "adamw (default), adamw-fused, adamw-8bit, or sgd with momentum", set_optimizer},
      {"attention", "sdpa|eager|flash", "the attention implementation (default sdpa)", set_attention},
      {"checkpointing", "", "activation checkpointing: recompute each layer's activations in the backward pass",
       [](CommandLine& line, OptionValue) { get_training_config(line).checkpointing = true; }},
      {"fused-loss", "", "the cross-entropy is fused or chunked, so the full logits are never allocated",
       [](CommandLine& line, OptionValue) { get_training_config(line).has_fused_loss = true; }},
      {"shard", "zero1|zero2|fsdp", "shard as ZeRO-1, ZeRO-2 or FSDP (ZeRO-3)", set_sharding},
      {"lora-rank", "N", "freeze the weights, and train LoRA adapters of rank N",
       [](CommandLine& line, OptionValue value) { get_training_config(line).lora_rank = parse_integer_option(value, 1, max_lora_rank); }},
      {"lora-targets", "all-linear|NAME,...", "the LoRA target modules (default all-linear), as in q_proj,v_proj", set_lora_targets},
      {"lora-dropout", "RATE", "the LoRA dropout probability (default 0)", set_lora_dropout},
      {"quantize", "nf4|int8", "with --lora-rank: bitsandbytes stores the frozen linear layers, as in QLoRA",
       [](CommandLine& line, OptionValue value) { get_training_config(line).quantization = parse_enum<Quantization>(value); }},
      {"expandable-segments", "", "the job sets expandable_segments:True (default: from PYTORCH_CUDA_ALLOC_CONF)",
       [](CommandLine& line, OptionValue) { get_batch(line).allocator.has_expandable_segments = true; }},
      {"engine", "auto|builtin|pytorch", "the source of the memory trace (default auto: builtin if it covers the model)", set_engine},
      {"trust-remote-code", "", "let the pytorch engine run the model's own code",
       [](CommandLine& line, OptionValue) { get_batch(line).trusts_remote_code = true; }},
      {"packed", "", "batches have no padding mask (default: samples are padded)",
       [](CommandLine& line, OptionValue) { get_workload(line).is_packed = true; }},
      {"no-kv-cache", "", "the training script sets use_cache=False (default: the config's use_cache)",
       [](CommandLine& line, OptionValue) { get_workload(line).disables_kv_cache = true; }},
      {"discard-outputs", "", "the training loop keeps only the loss, as Trainer does (default: all outputs)",
       [](CommandLine& line, OptionValue) { get_batch(line).discards_outputs = true; }},
      {"batch-size", "N", "test only this batch size per GPU",
       [](CommandLine& line, OptionValue value) { get_batch(line).batch_size = parse_batch_size(value); }},
      {"global-batch", "N", "recommend gradient accumulation steps for this global batch size",
       [](CommandLine& line, OptionValue value) { get_batch(line).global_batch = parse_integer_option(value, 1, max_global_batch_size); }},
      {"min-batch", "N", "the minimum batch size to test",
       [](CommandLine& line, OptionValue value) { get_batch(line).range.min_size = parse_batch_size(value); }},
      {"max-batch", "N", "the maximum batch size to test",
       [](CommandLine& line, OptionValue value) { get_batch(line).range.max_size = parse_batch_size(value); }},
      {"batch-step", "N", "test only multiples of N",
       [](CommandLine& line, OptionValue value) { get_batch(line).range.step = parse_batch_size(value); }},
  };
  // clang-format on
}

void validate_batch_range(const BatchRequest& batch) {
  const BatchRange& range = batch.range;
  if (range.get_first_size() > range.get_last_size())
    throw UsageError{"--min-batch, --max-batch and --batch-step leave no size to test"};
  if (batch.batch_size && (range.min_size != 1 || range.max_size != max_batch_size || range.step != 1))
    throw UsageError{"--batch-size cannot be combined with --min-batch, --max-batch or --batch-step"};
}

void load_workload_config(Settings& settings, bool starts_workers) {
  if (!settings.is_stage_enabled(StageName::batch)) return;
  BatchRequest& batch = settings.batch;
  validate_batch_range(batch);
  if (!batch.allocator.has_expandable_segments) batch.allocator = read_allocator_config(get_process_environment());
  if (const auto path = find_model_config_file(batch.workload.model); path && starts_workers)
    require_rereadable_file(*path);
  batch.config = read_model_config(batch.workload.model);
  select_engine(batch, {settings.libraries.program, settings.timeout});
}

}  // namespace gpucheck
