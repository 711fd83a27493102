// Evaluates combinations of memory-saving options: the largest batch size and the fewest GPUs for each.
#pragma once

#include "workload/batch_size_planner.hpp"
#include "workload/option_combinations.hpp"

namespace gpucheck {

struct MemoryOption {
  std::string options;  // The command-line options to add. They include --ranks if the job has too few GPUs.
  Index max_per_gpu = 0;
  std::int64_t min_bytes = 0;  // The peak at the smallest batch size.
  int rank_count = 1;
  std::optional<int> min_gpu_count;  // The fewest GPUs on which the requested batch size fits, if any number does.
  bool changes_training = false;
  std::optional<StepPhase> peak_phase = {};
  BatchRequest request;  // With the options applied.
};
GPUCHECK_REPORT_JSON(MemoryOption, (options, "options"), (max_per_gpu, "max_per_gpu"), (min_bytes, "least_bytes"),
                     (rank_count, "ranks"), (min_gpu_count, "min_gpus"), (changes_training, "changes_training"))

/// The least memory per GPU that any combination needs, on any number of GPUs.
struct MemoryLowerBound {
  std::string options;
  std::int64_t peak_bytes = 0;
  std::int64_t fixed_bytes = 0;        // The peak without the tensors that grow with the batch size.
  int gpu_count = 1;                   // 1 if the model has no layers for FSDP to shard.
  bool is_limited_by_experts = false;  // `gpu_count` is the number of experts.
  Index max_layer_parameter_count = 0;
};

class MemoryOptionPlanner {
 public:
  /// `nccl_bytes` is the memory that each rank loses if there is more than one. `planner` must outlive this object.
  MemoryOptionPlanner(const BatchSizePlanner& planner, const TargetHardware& hardware, std::int64_t nccl_bytes);

  /// Returns the combinations, least invasive first, without those that improve on no earlier one.
  [[nodiscard]] std::vector<MemoryOption> list_options() const;
  /// Returns the options to append so that the requested batch size, or else the smallest, passes the allocator replay
  /// with `option`: none if possible. Returns nullopt if it fails even with them.
  [[nodiscard]] std::optional<std::string> find_replay_options(const MemoryOption& option,
                                                               std::int64_t headroom_bytes) const;
  /// Returns the error of the first combination whose pass cannot be recorded. Call it after `list_options`.
  [[nodiscard]] std::optional<std::string> find_pass_error() const;
  /// `options` is the result of `list_options`. Returns nullopt if none of them has a pass with FSDP.
  [[nodiscard]] std::optional<MemoryLowerBound> compute_lower_bound(const std::vector<MemoryOption>& options) const;

 private:
  [[nodiscard]] PassResult record_pass(const Workload& workload, int rank_count) const;
  /// Appends the results for `combinations` that improve on all of `options`.
  void add_options(const std::vector<OptionCombination>& combinations, std::vector<MemoryOption>& options) const;
  [[nodiscard]] std::int64_t get_capacity_bytes(int rank_count) const;
  [[nodiscard]] MemoryPlan make_peak_plan(const RecordedPass& pass, const Workload& workload, int rank_count) const;
  [[nodiscard]] std::int64_t compute_peak_bytes(const RecordedPass& pass, const Workload& workload,
                                                int rank_count) const;
  [[nodiscard]] std::optional<int> find_min_gpu_count(const RecordedPass& pass, const Workload& workload) const;
  /// FSDP never splits an expert, so only the counts at which their number per GPU decreases are candidates.
  [[nodiscard]] std::optional<int> find_min_gpu_count_for_experts(const RecordedPass& pass, const Workload& workload,
                                                                  int expert_count, int first_gpu_count) const;
  [[nodiscard]] MemoryOption evaluate_combination(const OptionCombination& combination, const RecordedPass& pass) const;
  /// Evaluates `combination`, and again with the fused optimizer if the peak is in the optimizer step. Returns no
  /// option if the combination has no pass.
  [[nodiscard]] std::vector<MemoryOption> evaluate_optimizers(OptionCombination combination) const;

  const BatchSizePlanner& planner_;
  const BatchRequest& request_;
  TargetHardware hardware_;
  std::int64_t nccl_bytes_;
  Index required_batch_;  // --batch-size, or the smallest size in the range.
};

}  // namespace gpucheck
