// The batch stage with the pytorch engine. Rank 0's worker traces the model and plans, because both can take longer
// than the leader's heartbeat allows. All ranks then train the recommended batch size in real PyTorch.
#pragma once

#include "checks/batch/batch_report.hpp"
#include "checks/batch/pytorch_trial.hpp"

namespace gpucheck {

GPUCHECK_JSON(MemoryBudget, capacity_bytes, context_bytes, headroom_bytes, limiting_ranks, max_capacity_bytes,
              is_host_memory, deficit_bytes, supports_bf16)
GPUCHECK_JSON(BatchSearchResult, rank_count, budget, max_batch, estimate_reason, trials, out_of_memory_ranks)
GPUCHECK_JSON(BatchReport, section, summary, lines, findings)
GPUCHECK_JSON(Accumulation, per_gpu, step_count)

struct PlannedBatch {
  std::optional<std::string> trace_error;
  Index max_batch = 0;                  // 0 if the minimum or the requested batch size does not fit.
  std::int64_t min_required_bytes = 0;  // The peak at that size.
  bool has_images = false;
};
GPUCHECK_JSON(PlannedBatch, trace_error, max_batch, min_required_bytes, has_images)

/// What happens if the model cannot be traced.
enum class TraceErrorAction { skip_stage, throw_usage_error };

/// `search_result` has the rank count, the budget and any reason not to train.
void check_batch_with_pytorch(StageContext& stage, BatchSearchResult search_result,
                              const ByRank<ProcessMemoryLimit>& memory_limits, TraceErrorAction trace_error_action);

}  // namespace gpucheck
