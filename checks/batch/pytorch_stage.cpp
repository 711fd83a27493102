#include "checks/batch/pytorch_stage.hpp"

#include "base/text.hpp"
#include "checks/devices/recheck.hpp"

namespace gpucheck {
namespace {

/// Traces the model on the first call. The rank count and the capacity are the same in all of a job's requests.
const BatchSizePlanner& get_worker_planner(Worker& worker, const BatchSearchResult& search_result) {
  auto& planner = worker.get_state<std::optional<BatchSizePlanner>>();
  begin_step("planning the batch size", TimeoutClass::startup);
  if (!planner)
    planner.emplace(worker.settings.batch, search_result.rank_count, search_result.budget.get_capacity_or_unlimited());
  return *planner;
}

PlannedBatch plan_max_batch(Worker& worker, const BatchSearchResult& search_result) {
  const BatchRequest& request = worker.settings.batch;
  try {
    const BatchSizePlanner& planner = get_worker_planner(worker, search_result);
    const Index min_batch = request.batch_size.value_or(request.range.get_first_size());
    return {.max_batch = get_planned_batch_size(request, planner),
            .min_required_bytes = planner.get_plan().compute_peak(min_batch).total_bytes,
            .has_images = planner.get_summary().image_size.has_value()};
  } catch (const UsageError& error) {
    return {.trace_error = error.what()};
  }
}

Accumulation recommend_accumulation(Worker& worker, const BatchSearchResult& search_result) {
  return get_worker_planner(worker, search_result)
      .recommend_batch(search_result.max_batch, search_result.budget.headroom_bytes)
      .accumulation;
}

BatchReport make_report_in_worker(Worker& worker, const BatchSearchResult& search_result) {
  return make_batch_report(worker.settings.batch, get_worker_planner(worker, search_result), search_result);
}

const Probe plan_batch_probe{"batch.plan", plan_max_batch};
const Probe recommend_batch_probe{"batch.recommend", recommend_accumulation};
const Probe batch_report_probe{"batch.report", make_report_in_worker};

/// Returns why training from random weights would not allocate what the job does.
std::optional<std::string> find_unsupported_option(const TrainingConfig& training_config, int rank_count) {
  const Sharding sharding = rank_count > 1 ? training_config.sharding : Sharding::none;
  if (training_config.quantization != Quantization::none)
    return "--quantize was not run, because transformers quantizes weights only while it loads a checkpoint";
  if (sharding == Sharding::zero2) return "--shard zero2 was not run, because it requires DeepSpeed's training loop";
  if (sharding == Sharding::fsdp && training_config.optimizer == Optimizer::adamw_8bit)
    return "--optimizer adamw-8bit was not run, because bitsandbytes does not support FSDP2's sharded tensors";
  return std::nullopt;
}

std::vector<std::string> format_confirmation(const Confirmation& confirmation, int rank_count) {
  std::string rates = fmt::format("{} samples/s", format_rounded_number(confirmation.samples_per_second));
  if (confirmation.tokens_per_second)
    rates = fmt::format("{} tokens/s, {}", format_integer(std::llround(*confirmation.tokens_per_second)), rates);
  std::string peak = format_size(confirmation.peak_allocated_bytes) + " allocated";
  if (confirmation.peak_reserved_bytes) {
    peak +=
        fmt::format(", {} reserved, plus {} of context and libraries", format_size(*confirmation.peak_reserved_bytes),
                    format_size(confirmation.context_bytes.value_or(0)));
  }
  return {fmt::format("confirmed: PyTorch {} trained {} at a batch of {} on {}, from random weights",
                      confirmation.pytorch_version, format_count(confirmation.step_count, "step"),
                      format_integer(confirmation.batch_size), format_count(rank_count, "rank")),
          fmt::format("  {} in total; peak memory {}", rates, peak)};
}

class PytorchStage {
 public:
  PytorchStage(StageContext& stage, BatchSearchResult search_result, const ByRank<ProcessMemoryLimit>& memory_limits)
      : stage_{stage},
        request_{stage.settings.batch},
        search_result_{std::move(search_result)},
        memory_limits_{memory_limits} {}

  void run_checks(TraceErrorAction trace_error_action) {
    std::optional<std::string>& estimate_reason = search_result_.estimate_reason;
    if (!estimate_reason)
      estimate_reason = find_unsupported_option(request_.workload.training_config, search_result_.rank_count);
    if (!estimate_reason) release_gpu_contexts();
    const std::optional<PlannedBatch> planned = run_on_first_rank(plan_batch_probe);
    if (!planned) return;
    if (planned->trace_error) {
      if (trace_error_action == TraceErrorAction::throw_usage_error) throw UsageError{*planned->trace_error};
      return stage_.mark_stage_skipped(*planned->trace_error);
    }
    search_result_.max_batch = planned->max_batch;
    // A CPU rank's limit is checked after each operator, so one that is far too large could exhaust the host's memory.
    if (!estimate_reason && planned->min_required_bytes / 2 > search_result_.budget.max_capacity_bytes)
      estimate_reason = "nothing was run, because the plan needs more than twice the available memory";
    if (!estimate_reason) confirm_recommendation(*planned);
    if (std::optional<BatchReport> report = run_on_first_rank(batch_report_probe)) add_report(std::move(*report));
  }

 private:
  /// Returns nullopt if the stage has failed.
  template <class Result>
  std::optional<Result> run_on_first_rank(const Probe<BatchSearchResult, Result>& probe) {
    if (stage_.has_failed()) return std::nullopt;
    ByRank<Result> results = stage_.collect_results(
        "batch.plan", probe.run_on_groups(stage_.executor, make_single_group({0}, search_result_)));
    if (results.empty()) return std::nullopt;
    return std::move(results.begin()->second);
  }

  /// Replaces the workers by ones without a CUDA context or NCCL buffers, so that PyTorch has the memory that the job
  /// would have, also on a GPU in exclusive mode.
  void release_gpu_contexts() {
    if (stage_.settings.device != DeviceKind::cuda) return;
    recheck_devices(stage_);  // Reports the Xids that the old workers have received.
    if (stage_.has_failed()) return;
    stage_.collect_results("batch.start",
                           stop_training_probe.run_on_all_ranks(stage_.executor, {}, {.uses_new_workers = true}));
    if (!stage_.has_failed()) recheck_devices(stage_);  // Starts the new workers' Xid monitors.
  }

  /// Trains the recommended size. After each out-of-memory error, lowers `max_batch` and trains the new recommendation.
  void confirm_recommendation(const PlannedBatch& planned) {
    // Of the size that failed. Fragmentation explains a small error; a kernel that differs from the trace, a large one.
    constexpr std::array<Index, 4> retry_percentages{95, 85, 70, 50};
    const Index min_batch = request_.batch_size.value_or(request_.range.get_first_size());

    search_result_.max_batch =
        std::max(planned.max_batch, min_batch);  // A real trial also overrules a predicted failure.
    for (std::size_t retry_count = 0;; ++retry_count) {
      const std::optional<Accumulation> accumulation = run_on_first_rank(recommend_batch_probe);
      if (!accumulation) return;
      const Index batch = accumulation->per_gpu;
      const PytorchTrialResult trial =
          run_pytorch_trial(stage_, {batch, accumulation->step_count > 1, planned.has_images}, memory_limits_);
      if (trial.estimate_reason) {
        search_result_.estimate_reason = trial.estimate_reason;
        search_result_.max_batch = std::min(search_result_.max_batch, planned.max_batch);
      }
      if (stage_.has_failed() || trial.estimate_reason) return;
      confirmation_ = trial.confirmation;
      search_result_.trials.push_back({batch, confirmation_.has_value()});
      if (confirmation_) return;

      record_out_of_memory(batch, trial.out_of_memory_ranks);
      if (batch <= min_batch) {
        search_result_.max_batch = 0;
        return;
      }
      if (retry_count == retry_percentages.size()) return report_exhausted_retries(batch);
      search_result_.max_batch =
          std::max(min_batch, request_.range.round_down_batch(batch * retry_percentages[retry_count] / 100));
    }
  }

  void record_out_of_memory(Index batch, const RankSet& ranks) {
    search_result_.out_of_memory_ranks = std::ssize(ranks) < search_result_.rank_count ? ranks : RankSet{};
    out_of_memory_lines_.push_back(fmt::format("PyTorch ran out of memory at a batch of {} on {}",
                                               format_integer(batch), format_rank_label(ranks)));
    stage_.executor.print_progress(out_of_memory_lines_.back());
  }

  void report_exhausted_retries(Index last_batch) {
    stage_.add_findings(
        {{.check = "batch.memory",
          .cause = Cause::gpu_memory,
          .ranks = search_result_.out_of_memory_ranks,
          .summary = fmt::format("PyTorch needs far more memory than the plan: a batch of {} does not fit",
                                 format_integer(last_batch)),
          .evidence = out_of_memory_lines_,
          .fix = fmt::format("run again with --max-batch {}",
                             std::max(request_.range.get_first_size(), last_batch / 2))}});
  }

  void add_report(BatchReport report) {
    std::ranges::copy(out_of_memory_lines_, std::back_inserter(report.lines));
    if (confirmation_) {
      report.section["confirmation"] = *confirmation_;
      std::ranges::move(format_confirmation(*confirmation_, search_result_.rank_count),
                        std::back_inserter(report.lines));
    }
    add_batch_report(std::move(report), stage_.report, stage_.result, stage_.findings);
  }

  StageContext& stage_;
  const BatchRequest& request_;
  BatchSearchResult search_result_;
  const ByRank<ProcessMemoryLimit>& memory_limits_;
  std::optional<Confirmation> confirmation_;
  std::vector<std::string> out_of_memory_lines_;
};

}  // namespace

void check_batch_with_pytorch(StageContext& stage, BatchSearchResult search_result,
                              const ByRank<ProcessMemoryLimit>& memory_limits, TraceErrorAction trace_error_action) {
  PytorchStage{stage, std::move(search_result), memory_limits}.run_checks(trace_error_action);
}

}  // namespace gpucheck
