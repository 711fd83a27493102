// The model and the training configuration that the user specifies.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/named_enum.hpp"
#include "device/kernels/numbers.hpp"

namespace gpucheck {

/// `bf16` stores the weights in bf16. The mixed precisions use autocast with fp32 weights.
enum class TrainingPrecision { fp32, tf32, bf16, bf16_mixed, fp16_mixed };
GPUCHECK_ENUM_NAMES(TrainingPrecision, "fp32", "tf32", "bf16", "bf16-mixed", "fp16-mixed")

enum class Optimizer { adamw, adamw_fused, sgd, adamw_8bit };
GPUCHECK_ENUM_NAMES(Optimizer, "adamw", "adamw-fused", "sgd", "adamw-8bit")

enum class AttentionKind { sdpa, eager, flash };
GPUCHECK_ENUM_NAMES(AttentionKind, "sdpa", "eager", "flash")

/// The format in which bitsandbytes stores the frozen weights of linear layers.
enum class Quantization { none, nf4, int8 };
GPUCHECK_ENUM_NAMES(Quantization, "none", "nf4", "int8")

/// ZeRO-1 shards the optimizer state, ZeRO-2 also the gradients, and FSDP (ZeRO-3) also the weights.
enum class Sharding { none, zero1, zero2, fsdp };
GPUCHECK_ENUM_NAMES(Sharding, "none", "zero1", "zero2", "fsdp")

/// The approximate size of the buckets in which DDP reduces gradients.
inline constexpr Index ddp_bucket_bytes = Index{25} << 20;

inline constexpr Index max_lora_rank = 4096;

struct TrainingConfig {
  TrainingPrecision precision = TrainingPrecision::fp32;
  Optimizer optimizer = Optimizer::adamw;
  AttentionKind attention = AttentionKind::sdpa;
  bool checkpointing = false;
  Sharding sharding = Sharding::none;
  Index lora_rank = 0;
  std::vector<std::string> lora_targets;  // peft's `target_modules`. Empty for `all-linear`.
  std::optional<double> lora_dropout;     // If empty, that of the adapter that --model names, or else 0.
  bool has_fused_loss = false;  // The output embedding and the cross-entropy run in chunks, without the full logits.
  Quantization quantization = Quantization::none;
  bool promotes_cached_values = true;  // Before transformers 5.24, the key-value cache stores values in the keys' type.

  friend bool operator==(const TrainingConfig&, const TrainingConfig&) = default;

  /// Returns the type of the weights, their gradients and the optimizer state.
  [[nodiscard]] DataType get_weight_type() const {
    return precision == TrainingPrecision::bf16 ? DataType::bf16 : DataType::fp32;
  }
  /// Returns the operand type of GEMMs and convolutions.
  [[nodiscard]] DataType get_compute_type() const {
    if (precision == TrainingPrecision::fp16_mixed) return DataType::fp16;
    return precision == TrainingPrecision::bf16_mixed ? DataType::bf16 : get_weight_type();
  }
  [[nodiscard]] bool is_mixed_precision() const { return get_weight_type() != get_compute_type(); }
  [[nodiscard]] int count_states_per_weight() const { return optimizer == Optimizer::sgd ? 1 : 2; }
  /// FSDP's mixed precision all-gathers the weights in 16 bits, and keeps fp32 only in the shards.
  [[nodiscard]] bool gathers_16_bit_weights(int rank_count) const {
    return is_mixed_precision() && sharding == Sharding::fsdp && rank_count > 1;
  }
  /// Returns true for the options that the memory plan supports, but the built-in training step does not.
  [[nodiscard]] bool is_estimate_only() const {
    return sharding != Sharding::none || lora_rank > 0 || has_fused_loss || optimizer == Optimizer::adamw_8bit ||
           attention == AttentionKind::flash;
  }
};

struct Workload {
  std::string model;  // A preset, a config.json or its directory. Empty for the reference model.
  std::optional<Index> seq_len, image_size;
  TrainingConfig training_config;
  bool is_packed = false;          // Batches have no padding mask.
  bool disables_kv_cache = false;  // The training script overrides the config with `use_cache=False`.

  friend bool operator==(const Workload&, const Workload&) = default;
};

}  // namespace gpucheck
