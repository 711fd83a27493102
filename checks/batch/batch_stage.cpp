#include "checks/batch/batch_stage.hpp"

#include "base/text.hpp"
#include "checks/batch/batch_probes.hpp"
#include "checks/batch/batch_report.hpp"
#include "checks/batch/pytorch_stage.hpp"
#include "checks/collectives/join.hpp"
#include "checks/stages.hpp"
#include "workload/gpu_capacity.hpp"
#include "workload/training/model/model.hpp"

namespace gpucheck {
namespace {

/// The driver's allocation granularity.
constexpr std::int64_t gpu_page_bytes = 2 * MiB;

class BatchStage {
 public:
  BatchStage(StageContext& stage, TraceErrorAction trace_error_action)
      : stage_{stage},
        trace_error_action_{trace_error_action},
        request_{get_builtin_request(stage.settings.batch)},
        training_config_{request_.workload.training_config},
        on_gpu_{stage.settings.device == DeviceKind::cuda},
        page_bytes_{on_gpu_ ? gpu_page_bytes : 1},
        search_result_{.rank_count = stage.executor.get_rank_count()} {}

  void run_checks() {
    const bool uses_pytorch = stage_.settings.batch.engine == Engine::pytorch;
    const bool needs_communicator = on_gpu_ || !uses_pytorch;
    if ((needs_communicator && !join_all_ranks(stage_)) || !measure_budgets() || !check_rank_compatibility()) return;
    if (on_gpu_) scale_reference_model(request_, reference_ = find_reference_target());
    const std::int64_t warm_up_bytes = std::min(ddp_bucket_bytes, *search_result_.budget.capacity_bytes / 2);
    if (on_gpu_ && !search_result_.estimate_reason && warm_up_bytes >= MiB) {
      stage_.collect_results(
          "batch.libraries",
          warm_up_probe.run_on_all_ranks(stage_.executor, {warm_up_bytes, reference_}, {.is_synchronized = true}));
      if (stage_.has_failed() || !measure_budgets()) return;
    }
    graph_ = build_model(request_.config, request_.workload).graph;
    if (uses_pytorch) return run_pytorch_engine();
    if (training_config_.is_estimate_only()) {
      search_result_.estimate_reason =
          "the built-in training step does not run these options; --engine pytorch trains them in PyTorch";
    }

    const BatchSizePlanner planner{request_, search_result_.rank_count, *search_result_.budget.capacity_bytes};
    if (search_result_.estimate_reason) {
      search_result_.max_batch = get_planned_batch_size(request_, planner);
    } else {
      search_and_train_batch(planner);
    }
    if (stage_.has_failed()) return;
    add_batch_report(make_batch_report(request_, planner, search_result_), stage_.report, stage_.result,
                     stage_.findings);
    if (!gradient_line_.empty() && !stage_.has_failed()) stage_.result.lines.push_back(gradient_line_);
    if (const int count =
            search_result_.training.empty() ? 0 : search_result_.training.begin()->second.convolution_fallback_count) {
      stage_.result.verbose_lines.push_back(
          fmt::format("{} lacked workspace for cuDNN's first algorithm, so the samples/s may be low",
                      format_count(count, "convolution")));
    }
  }

 private:
  void run_pytorch_engine() {
    if (on_gpu_ && !search_result_.estimate_reason) check_reference_gradients();
    if (stage_.has_failed()) return;
    ByRank<ProcessMemoryLimit> memory_limits;
    for (const auto& [rank, budget] : budgets_)
      memory_limits[rank] = {budget.usable_bytes + budget.context_bytes, budget.other_process_bytes};
    check_batch_with_pytorch(stage_, search_result_, memory_limits, trace_error_action_);
    if (!gradient_line_.empty() && !stage_.has_failed())
      stage_.result.lines.push_back("the reference model: " + gradient_line_);
  }

  /// PyTorch's kernels are not deterministic, so the comparison between GPUs uses the built-in training step.
  void check_reference_gradients() {
    const std::int64_t slab_bytes = compute_slab_bytes(1);
    if (slab_bytes + thresholds::library_headroom_bytes <= *search_result_.budget.capacity_bytes &&
        reserve_on_all_ranks({slab_bytes})) {
      gradient_line_ = check_gradients(stage_, {.reference = reference_});
    } else {
      gradient_line_ = "gradients were not compared, because too little GPU memory is free";
    }
    reserve_on_all_ranks({});
  }

  [[nodiscard]] ReferenceTarget find_reference_target() const {
    const auto oldest =
        std::ranges::min_element(budgets_, {}, [](const auto& entry) { return entry.second.architecture; });
    return {*search_result_.budget.capacity_bytes + search_result_.budget.context_bytes, oldest->second.architecture};
  }

  bool measure_budgets() {
    constexpr std::int64_t max_framework_margin_bytes = 256 * MiB;
    budgets_ = stage_.collect_results("batch.memory", memory_budget_probe.run_on_all_ranks(stage_.executor));
    if (stage_.has_failed()) return false;
    const auto get_usable_bytes = [](const auto& entry) { return entry.second.usable_bytes; };
    const RankMemoryBudget min_budget = std::ranges::min_element(budgets_, {}, get_usable_bytes)->second;
    const std::int64_t max_usable_bytes = std::ranges::max_element(budgets_, {}, get_usable_bytes)->second.usable_bytes;
    workspace_bytes_ = on_gpu_ ? get_cublas_workspace_bytes(min_budget.architecture) : 0;
    const auto compute_capacity = [&](std::int64_t bytes) {
      return std::max<std::int64_t>(0, bytes - workspace_bytes_) / page_bytes_ * page_bytes_;
    };
    MemoryBudget& budget = search_result_.budget = {
        .capacity_bytes = compute_capacity(min_budget.usable_bytes),
        .context_bytes = min_budget.context_bytes + workspace_bytes_,
        .headroom_bytes = on_gpu_ ? std::min(max_framework_margin_bytes, min_budget.usable_bytes / 32) : 0,
        .max_capacity_bytes = compute_capacity(max_usable_bytes),
        .is_host_memory = !on_gpu_,
        .deficit_bytes = std::max<std::int64_t>(0, workspace_bytes_ - min_budget.usable_bytes)};
    search_result_.detects_stragglers = on_gpu_;
    // Ranks normally differ by a few NCCL buffers, so differences within 2% are ignored.
    const std::int64_t tolerance_bytes = max_usable_bytes / 50;
    for (const auto& [rank, rank_budget] : budgets_) {
      if (max_usable_bytes - min_budget.usable_bytes > tolerance_bytes &&
          rank_budget.usable_bytes - min_budget.usable_bytes <= tolerance_bytes / 2)
        budget.limiting_ranks.insert(rank);
      if (on_gpu_ && rank_budget.architecture < min_bf16_architecture) budget.supports_bf16 = false;
      if (rank_budget.is_shared) search_result_.detects_stragglers = false;
      if (rank_budget.is_cublas_unavailable)
        search_result_.estimate_reason = fmt::format("cuBLAS is not installed for rank {}", rank);
      if (rank_budget.allocation_limit_reason)
        search_result_.estimate_reason =
            fmt::format("rank {} must not fill its GPU, because {}; pass --memory to set an allocation limit", rank,
                        *rank_budget.allocation_limit_reason);
    }
    return true;
  }

  bool check_rank_compatibility() {
    for (const auto& [rank, budget] : budgets_) {
      const RankMemoryBudget& first_budget = budgets_.begin()->second;
      const bool has_same_config = budget.config_checksum == first_budget.config_checksum;
      if (budget.parameter_count != first_budget.parameter_count || !has_same_config) {
        stage_.add_findings({{.check = "batch.model",
                              .cause = Cause::application,
                              .ranks = {rank},
                              .summary = "--model names a different model than it does on rank 0",
                              .evidence = {has_same_config ? fmt::format("{} parameters; rank 0 has {}",
                                                                         format_integer(budget.parameter_count),
                                                                         format_integer(first_budget.parameter_count))
                                                           : "the content of config.json differs"},
                              .fix = "put the config on a file system that all hosts share"}});
      }
      const TrainingConfig& requested_config = stage_.settings.batch.workload.training_config;
      if (auto finding = on_gpu_ ? evaluate_training_precision(requested_config, budget.architecture) : std::nullopt) {
        finding->ranks = {rank};
        stage_.add_findings({*finding});
      }
    }
    return !stage_.has_failed();
  }

  [[nodiscard]] std::int64_t round_up_to_pages(std::int64_t bytes) const {
    return (bytes + page_bytes_ - 1) / page_bytes_ * page_bytes_;
  }

  /// Returns the slab size that the built-in training step needs for `batch_size` samples.
  [[nodiscard]] std::int64_t compute_slab_bytes(Index batch_size) const {
    return round_up_to_pages(compute_training_bytes(graph_, training_config_, batch_size));
  }

  /// Returns the part of `total_bytes` to free before training, for kernels that the libraries load on first use.
  [[nodiscard]] std::int64_t compute_library_reserve(Index batch_size, std::int64_t planned_bytes,
                                                     std::int64_t total_bytes) const {
    constexpr std::int64_t max_kernel_bytes = 512 * MiB;
    constexpr std::int64_t planned_bytes_per_kernel_byte = 16;
    constexpr std::int64_t total_bytes_per_required_byte = 8;
    const auto get_unused_bytes = [&](Index sample_count) {
      return std::max<std::int64_t>(0, total_bytes - compute_slab_bytes(sample_count));
    };
    // The preferred reserve leaves the slab large enough for all `batch_size` samples.
    const std::int64_t kernel_bytes =
        round_up_to_pages(std::min(max_kernel_bytes, planned_bytes / planned_bytes_per_kernel_byte));
    const std::int64_t preferred_bytes = std::min(get_unused_bytes(batch_size), workspace_bytes_ + kernel_bytes);
    // Kernels fail to load with less than this. The trainer reduces its batch size to fit, down to one sample.
    const std::int64_t max_required_bytes = round_up_to_pages(total_bytes / total_bytes_per_required_byte);
    const std::int64_t required_bytes =
        std::min({thresholds::library_headroom_bytes, max_required_bytes, get_unused_bytes(1)});
    return std::max(preferred_bytes, required_bytes);
  }

  /// Covers the plan's peak and PyTorch's cuBLAS workspaces, even if the built-in training step needs less.
  [[nodiscard]] Reservation compute_reservation(const BatchSizePlanner& planner, Index batch_size) const {
    const std::int64_t planned_bytes = round_up_to_pages(planner.get_plan().compute_peak(batch_size).total_bytes);
    // This allocation will fail on every rank, so the training step's layout need not be computed.
    if (planned_bytes > 2 * search_result_.budget.max_capacity_bytes) return {planned_bytes, workspace_bytes_};
    const std::int64_t total_bytes = std::max(planned_bytes + workspace_bytes_, compute_slab_bytes(1));
    const std::int64_t reserve_bytes = on_gpu_ ? compute_library_reserve(batch_size, planned_bytes, total_bytes) : 0;
    return {total_bytes - reserve_bytes, reserve_bytes};
  }

  bool reserve_on_all_ranks(const Reservation& reservation) {
    if (stage_.has_failed()) return false;
    const auto results =
        stage_.collect_results("batch.memory", reserve_probe.run_on_all_ranks(stage_.executor, reservation));
    RankSet failed_ranks;
    for (const auto& [rank, fits] : results) {
      if (!fits) failed_ranks.insert(rank);
    }
    if (!failed_ranks.empty())
      search_result_.out_of_memory_ranks = failed_ranks.size() < results.size() ? failed_ranks : RankSet{};
    return !stage_.has_failed() && failed_ranks.empty();
  }

  void search_and_train_batch(const BatchSizePlanner& planner) {
    const auto try_batch = [&](Index batch) {
      return search_result_.trials
          .emplace_back(BatchTrial{batch, reserve_on_all_ranks(compute_reservation(planner, batch))})
          .fits;
    };
    BatchRange range = request_.batch_size ? BatchRange{*request_.batch_size, *request_.batch_size} : request_.range;
    Index& max_batch = search_result_.max_batch = search_from_estimate(planner.find_max_batch(), range, try_batch);
    // Training needs the slab of the largest size. If that no longer fits, the search continues with smaller sizes.
    while (max_batch > 0 && search_result_.trials.back().batch != max_batch && !try_batch(max_batch)) {
      range.max_size = max_batch - 1;
      max_batch =
          range.get_last_size() < range.get_first_size() ? 0 : search_from_estimate(range.max_size, range, try_batch);
    }
    if (max_batch > 0 && !stage_.has_failed()) train_in_reservation();
    reserve_on_all_ranks({});
  }

  void train_in_reservation() {
    constexpr double gradient_step_seconds = 0.1;
    constexpr double reference_step_seconds = 0.4;
    constexpr double model_step_seconds = 3;
    const double step_seconds = request_.workload.model.empty() ? reference_step_seconds : model_step_seconds;
    search_result_.training = stage_.collect_results(
        "batch.training",
        train_probe.run_on_all_ranks(stage_.executor, {search_result_.max_batch, step_seconds, reference_},
                                     {.is_synchronized = true}));
    if (!on_gpu_ || stage_.has_failed()) return;
    // A step on the trained batch took at most `step_seconds`.
    const Index batch =
        std::max<Index>(1, search_result_.training.begin()->second.batch * gradient_step_seconds / step_seconds);
    // Reserves only what `batch` needs, because its shapes may load more kernels. The probe throws without a slab.
    reserve_on_all_ranks({compute_training_bytes(graph_, training_config_, batch)});
    if (!stage_.has_failed()) gradient_line_ = check_gradients(stage_, {.batch = batch, .reference = reference_});
  }

  StageContext& stage_;
  TraceErrorAction trace_error_action_;
  BatchRequest request_;  // With the reference model scaled to the GPUs.
  const TrainingConfig& training_config_;
  Graph graph_;
  bool on_gpu_;
  std::int64_t page_bytes_;
  std::int64_t workspace_bytes_ = 0;
  ByRank<RankMemoryBudget> budgets_;
  BatchSearchResult search_result_;
  ReferenceTarget reference_;
  std::string gradient_line_;
};

}  // namespace

void check_batch(StageContext& stage) { BatchStage{stage, TraceErrorAction::skip_stage}.run_checks(); }

void check_batch_or_throw(StageContext& stage) { BatchStage{stage, TraceErrorAction::throw_usage_error}.run_checks(); }

}  // namespace gpucheck
