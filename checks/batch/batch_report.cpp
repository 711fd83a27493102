#include "checks/batch/batch_report.hpp"

#include "base/text.hpp"
#include "checks/batch/batch_assumptions.hpp"
#include "checks/batch/batch_section.hpp"
#include "checks/batch/memory_options_report.hpp"

namespace gpucheck {
namespace {

/// If the largest batch size is below this, the report lists options that reduce memory use.
constexpr Index small_batch_threshold = 4;

/// The report explains a recommended batch size below 90% of the largest.
bool needs_explanation(Index recommended_batch, Index max_batch) { return 10 * recommended_batch < 9 * max_batch; }

class BatchReportBuilder {
 public:
  BatchReportBuilder(const BatchRequest& request, const BatchSizePlanner& planner,
                     const BatchSearchResult& search_result)
      : request_{request},
        planner_{planner},
        search_result_{search_result},
        budget_{search_result.budget},
        model_{planner.get_summary()},
        is_reference_{request.workload.model.empty()},
        batch_{request.batch_size.value_or(std::max(search_result.max_batch, request.range.get_first_size()))},
        peak_{planner.get_plan().compute_peak(batch_)} {}

  BatchReport build_report() && {
    add_workload();
    if (!is_reference_) add_assumptions();
    add_max_batch();
    if (search_result_.max_batch > 0 && !is_reference_ && budget_.capacity_bytes) recommend_batch_size();
    add_memory_breakdown();
    add_training();
    if (needs_memory_options()) add_memory_options();
    if (has_no_safe_batch()) add_fragmentation_finding();
    if (search_result_.max_batch == 0) add_out_of_memory_finding();
    if (search_result_.estimate_reason)
      report_.lines.push_back("an estimate from the memory plan: " + *search_result_.estimate_reason);
    report_.section = section_;
    return std::move(report_);
  }

 private:
  [[nodiscard]] bool is_bound_by_memory() const {
    return !request_.batch_size && search_result_.max_batch < request_.range.get_last_size();
  }

  [[nodiscard]] bool has_no_safe_batch() const { return recommendation_ && !recommendation_->fragmentation_bytes; }

  [[nodiscard]] bool needs_memory_options() const {
    if (is_reference_ || !budget_.capacity_bytes) return false;
    if (request_.always_lists_options || search_result_.max_batch == 0 || has_no_safe_batch()) return true;
    return search_result_.max_batch < small_batch_threshold && is_bound_by_memory();
  }

  [[nodiscard]] WorkloadSummary summarize_workload() const {
    const TrainingConfig& training_config = request_.workload.training_config;
    WorkloadSummary workload{.model = is_reference_ ? "reference" : request_.workload.model,
                             .is_reference = is_reference_,
                             .architecture = model_.architecture,
                             .seq_len = model_.seq_len,
                             .image_size = model_.image_size,
                             .precision = training_config.precision,
                             .optimizer = training_config.optimizer,
                             .checkpointing = training_config.checkpointing,
                             .sharding = training_config.sharding,
                             .lora_rank = training_config.lora_rank,
                             .rank_count = search_result_.rank_count,
                             .has_padding_mask = model_.has_padding_mask,
                             .returns_kv_cache = model_.returns_kv_cache,
                             .has_fused_loss = training_config.has_fused_loss,
                             .quantization = training_config.quantization,
                             .has_expandable_segments = request_.allocator.has_expandable_segments,
                             .keeps_outputs = !request_.discards_outputs};
    if (model_.has_attention) workload.attention = training_config.attention;
    if (training_config.lora_rank > 0) {
      workload.lora_targets = model_.lora_targets;
      workload.lora_dropout = training_config.lora_dropout.value_or(0);
    }
    return workload;
  }

  [[nodiscard]] std::string describe_inputs() const {
    if (!model_.input_description.empty()) return model_.input_description;
    std::vector<std::string> inputs;
    if (model_.seq_len) inputs.push_back(format_count(*model_.seq_len, "token"));
    if (model_.image_size) inputs.push_back(fmt::format("{0} x {0} pixels", *model_.image_size));
    return fmt::format("{}", fmt::join(inputs, " and "));
  }

  void add_workload() {
    const TrainingConfig& training_config = request_.workload.training_config;
    const bool has_attention = model_.has_attention;
    if (request_.engine == Engine::pytorch) section_.engine = Engine::pytorch;
    section_.workload = summarize_workload();
    section_.is_estimate = search_result_.estimate_reason.has_value();
    section_.parameter_count = model_.parameter_count;
    section_.peak_tensor_bytes = peak_.tensor_bytes;
    section_.trials = search_result_.trials;

    report_.lines.push_back(
        is_reference_ ? fmt::format("the reference model, {} parameters; pass --model for a recommended batch",
                                    format_integer(model_.parameter_count))
                      : fmt::format("{}: {}{}, {} parameters", request_.workload.model, model_.architecture,
                                    model_.is_head_assumed ? " (assumed: the config names no task)" : "",
                                    format_integer(model_.parameter_count)));
    std::vector<std::string> parts{describe_inputs(), std::string{get_enum_name(training_config.precision)},
                                   std::string{get_enum_name(training_config.optimizer)}};
    if (has_attention)
      parts.push_back(fmt::format("{} attention, {}checkpointing", get_enum_name(training_config.attention),
                                  training_config.checkpointing ? "" : "no "));
    if (training_config.has_fused_loss) parts.emplace_back("fused loss");
    if (training_config.lora_rank > 0) parts.push_back(fmt::format("LoRA of rank {}", training_config.lora_rank));
    if (training_config.quantization != Quantization::none)
      parts.push_back(fmt::format("{} weights", get_enum_name(training_config.quantization)));
    parts.push_back(
        search_result_.rank_count == 1
            ? "1 rank"
            : fmt::format("{} over {} ranks",
                          training_config.sharding == Sharding::none ? "DDP" : get_enum_name(training_config.sharding),
                          search_result_.rank_count));
    report_.lines.push_back(fmt::format("{}", fmt::join(parts, ", ")));
  }

  void add_assumptions() {
    section_.assumptions = list_batch_assumptions(request_, model_, search_result_.rank_count);
    for (const std::string& assumption : *section_.assumptions) report_.lines.push_back("assumes " + assumption);
  }

  void add_max_batch() {
    const std::string label = search_result_.estimate_reason ? "estimate: " : "";
    const char* unit = budget_.is_host_memory ? "rank" : "GPU";
    if (!request_.batch_size) {
      section_.max_per_gpu = search_result_.max_batch;
      report_.summary =
          fmt::format("{}largest batch {} per {}{}{}", label, format_integer(search_result_.max_batch), unit,
                      is_reference_ ? ", for the reference model" : "", is_bound_by_memory() ? "" : " (--max-batch)");
    } else {
      report_.summary = fmt::format("{}a batch of {} per {} {} {}", label, format_integer(batch_), unit,
                                    budget_.capacity_bytes ? "fits, in" : "needs", format_size(get_required_bytes()));
      if (search_result_.estimate_reason && budget_.capacity_bytes) section_.max_per_gpu = planner_.find_max_batch();
    }
    if (budget_.limiting_ranks.empty()) return;
    section_.limiting_ranks = budget_.limiting_ranks;
    if (search_result_.max_batch == 0 || !is_bound_by_memory()) return;
    report_.findings.push_back(
        {.check = "batch.unequal-memory",
         .severity = Severity::note,
         .cause = Cause::gpu_memory,
         .ranks = budget_.limiting_ranks,
         .summary = "the least free memory, which limits the batch size of every rank",
         .evidence = {describe_unequal_memory()},
         .fix = "use GPUs with the same memory, and stop other processes that nvidia-smi lists on them"});
  }

  [[nodiscard]] std::int64_t get_required_bytes() const { return peak_.total_bytes + budget_.context_bytes; }
  [[nodiscard]] std::int64_t get_available_bytes() const {
    return budget_.get_capacity_or_unlimited() + budget_.context_bytes - budget_.deficit_bytes;
  }
  [[nodiscard]] std::string describe_unequal_memory() const {
    return fmt::format("{} for tensors, where other ranks have up to {}", format_size(*budget_.capacity_bytes),
                       format_size(budget_.max_capacity_bytes));
  }

  void recommend_batch_size() {
    const Recommendation& recommendation =
        recommendation_.emplace(planner_.recommend_batch(search_result_.max_batch, budget_.headroom_bytes));
    section_.memory.fragmentation_bytes = recommendation.fragmentation_bytes;
    if (!request_.batch_size)
      report_.summary += fmt::format("; use {}", format_integer(recommendation.accumulation.per_gpu));
    if (recommendation.fragmentation_bytes || !request_.batch_size) add_recommendation(recommendation.accumulation);
    if (!request_.batch_size) add_recommendation_reasons(recommendation);
  }

  void add_recommendation_reasons(const Recommendation& recommendation) {
    if (!needs_explanation(recommendation.accumulation.per_gpu, search_result_.max_batch)) return;
    const auto add_reason = [this](const std::string& reason) { report_.lines.push_back("  " + reason); };
    if (!recommendation.max_batch_by_peak && !recommendation.fragmented_batch) return;
    if (peak_.phase == StepPhase::optimizer && request_.workload.training_config.optimizer == Optimizer::adamw)
      add_reason("AdamW's temporary tensors fill the memory at any batch size (otherwise: --optimizer adamw-fused)");
    if (const auto batch = recommendation.max_batch_by_peak) {
      std::vector<std::string_view> causes;
      if (budget_.headroom_bytes > 0) causes.emplace_back("a margin for PyTorch's CUDA context");
      if (!request_.discards_outputs)
        causes.emplace_back("the outputs that the loop keeps (otherwise: --discard-outputs)");
      if (causes.empty()) causes.emplace_back("accumulated gradients");
      add_reason(
          fmt::format("a batch of {} does not fit with {}", format_integer(*batch + 1), fmt::join(causes, " and ")));
    }
    if (const auto batch = recommendation.fragmented_batch) {
      add_reason(fmt::format("a batch of {} fails from fragmentation in PyTorch's allocator{}", format_integer(*batch),
                             request_.allocator.has_expandable_segments ? "" : " (otherwise: --expandable-segments)"));
    }
  }

  void add_fragmentation_finding() {
    const Index batch = recommendation_->accumulation.per_gpu;
    BatchRequest frugal_request = planner_.get_request();
    frugal_request.allocator.has_expandable_segments = true;
    frugal_request.discards_outputs = true;
    const BatchSizePlanner frugal_planner{frugal_request, search_result_.rank_count, *budget_.capacity_bytes};
    const bool fits_without_options =
        frugal_planner.recommend_batch(batch, budget_.headroom_bytes).fragmentation_bytes.has_value();
    report_.findings.push_back(
        {.check = "batch.fragmentation",
         .severity = Severity::warn,
         .cause = Cause::gpu_memory,
         .summary = fmt::format("a batch of {} leaves so little headroom that PyTorch may run out of memory", batch),
         .evidence = {fmt::format("a replay of PyTorch's allocator runs out of memory{}",
                                  request_.discards_outputs ? "" : ", in a loop that keeps the model's outputs")},
         .fix = fits_without_options
                    ? "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and keep only the loss of each step"
                    : describe_option_fix()});
  }

  void add_recommendation(Accumulation accumulation) {
    section_.recommended_per_gpu = accumulation.per_gpu;
    section_.accumulation_steps = accumulation.step_count;
    section_.global_batch = accumulation.per_gpu * search_result_.rank_count * accumulation.step_count;
    std::ranges::move(format_recommendation(accumulation, search_result_.rank_count, request_.global_batch,
                                            section_.max_per_gpu.value_or(0)),
                      std::back_inserter(report_.lines));
  }

  [[nodiscard]] std::string describe_peak_phase() const {
    if (!peak_.phase) return "";
    return fmt::format(", in the {} {}", get_enum_name(*peak_.phase),
                       peak_.phase == StepPhase::optimizer ? "step" : "pass");
  }

  void add_memory_breakdown() {
    constexpr std::size_t categories_per_line = 4;
    MemoryBreakdown& memory = section_.memory;
    memory.batch_size = batch_;
    memory.weight_bytes = peak_.get_category_bytes(MemoryCategory::weights);
    memory.gradient_bytes = peak_.get_category_bytes(MemoryCategory::gradients);
    memory.optimizer_bytes = peak_.get_category_bytes(MemoryCategory::optimizer);
    memory.activation_bytes =
        peak_.get_category_bytes(MemoryCategory::activations) + peak_.get_category_bytes(MemoryCategory::logits);
    memory.logit_bytes = peak_.get_category_bytes(MemoryCategory::logits);
    memory.peak_phase = peak_.phase;
    memory.bucket_bytes = peak_.get_category_bytes(MemoryCategory::buckets);
    memory.workspace_bytes = peak_.get_category_bytes(MemoryCategory::scratch);
    memory.context_bytes = budget_.context_bytes;
    memory.total_bytes = get_required_bytes();
    if (budget_.capacity_bytes) memory.available_bytes = get_available_bytes();

    const std::int64_t negligible_bytes = memory.total_bytes / 10'000;
    std::vector<std::string> categories;
    for (const auto& [label, bytes] :
         {std::pair{"weights", memory.weight_bytes}, std::pair{"gradients", memory.gradient_bytes},
          std::pair{"optimizer", memory.optimizer_bytes}, std::pair{"logits", memory.logit_bytes},
          std::pair{memory.logit_bytes > negligible_bytes ? "other activations" : "activations",
                    memory.activation_bytes - memory.logit_bytes},
          std::pair{"DDP buckets", memory.bucket_bytes}, std::pair{"workspace", memory.workspace_bytes},
          std::pair{"context and libraries", memory.context_bytes}}) {
      if (bytes > negligible_bytes) categories.push_back(fmt::format("{} {}", label, format_size(bytes)));
    }
    report_.lines.push_back(fmt::format(
        "a batch of {} peaks at {}{}{}:", format_integer(batch_), format_size(memory.total_bytes),
        memory.available_bytes ? " of " + format_size(*memory.available_bytes) : "", describe_peak_phase()));
    for (std::size_t offset = 0; offset < categories.size(); offset += categories_per_line) {
      const std::size_t count = std::min(categories_per_line, categories.size() - offset);
      report_.lines.push_back(fmt::format("  {}", fmt::join(std::span{categories}.subspan(offset, count), ", ")));
    }
  }

  void add_training() {
    const Findings findings = evaluate_training(search_result_.training, search_result_.detects_stragglers);
    report_.findings.insert(report_.findings.end(), findings.begin(), findings.end());
    if (search_result_.training.empty() || contains_failure(findings)) return;
    const TrainingRecord& first_record = search_result_.training.begin()->second;
    double step_seconds = 1e-9;
    // The slowest rank waits least, so the minimum is the time of the all-reduce itself.
    double communication_seconds = first_record.communication_seconds;
    for (const auto& [rank, record] : search_result_.training) {
      step_seconds = std::max(step_seconds, record.step_seconds);
      communication_seconds = std::min(communication_seconds, record.communication_seconds);
    }
    const double rate = static_cast<double>(first_record.batch * search_result_.rank_count) / step_seconds;
    const double communication_fraction = communication_seconds / step_seconds;
    section_.training = TrainingSummary{.batch_size = first_record.batch,
                                        .losses = first_record.losses,
                                        .samples_per_second = rate,
                                        .communication_fraction = communication_fraction,
                                        .loss_scale_overflow_count = first_record.overflow_count,
                                        .straggler_ranks = findings.empty() ? RankSet{} : findings.front().ranks};
    report_.lines.push_back(fmt::format(
        "{} on {}{}: the loss decreased from {:.3f} to {:.3f}{}", format_count(std::ssize(first_record.losses), "step"),
        format_count(first_record.batch, "sample"),
        first_record.batch < batch_ ? fmt::format(" (with the memory for {} reserved)", format_integer(batch_)) : "",
        first_record.losses.front(), first_record.losses.back(),
        search_result_.rank_count > 1 ? "; the replicas are bit-identical" : ""));
    report_.lines.push_back(
        fmt::format("{} samples/s with gpucheck's kernels{}", format_rounded_number(rate),
                    search_result_.rank_count > 1
                        ? fmt::format("; {:.0f}% of a step waits for the all-reduce", 100 * communication_fraction)
                        : ""));
  }

  void add_memory_options() {
    const MemoryOptionsReport& options = options_report_.emplace(planner_, budget_, search_result_.rank_count, batch_);
    if (!options.get_options().empty()) section_.memory_options = options.get_options();
    std::ranges::copy(options.get_lines(), std::back_inserter(report_.lines));
  }

  [[nodiscard]] std::string describe_option_fix() const {
    return options_report_ ? options_report_->describe_option_fix() : std::string{default_memory_fix};
  }

  void add_out_of_memory_finding() {
    const std::int64_t available = get_available_bytes();
    Finding finding{
        .check = "batch.memory",
        .cause = Cause::gpu_memory,
        .ranks = budget_.limiting_ranks.empty() ? search_result_.out_of_memory_ranks : budget_.limiting_ranks,
        .summary =
            fmt::format("a batch of {} does not fit: it needs {}{}", format_integer(batch_),
                        format_size(get_required_bytes()), search_result_.estimate_reason ? ", by estimate" : ""),
        .evidence = {fmt::format(
            "{} is available{}", format_size(available),
            get_required_bytes() <= available ? " according to the driver, but the allocation failed" : "")}};
    if (!budget_.limiting_ranks.empty()) finding.evidence.push_back(describe_unequal_memory());
    if (const Index planned = planner_.find_max_batch(); request_.batch_size && planned > 0 && planned < batch_) {
      finding.fix = fmt::format("use a batch of {} and accumulate gradients",
                                planner_.recommend_batch(planned, budget_.headroom_bytes).accumulation.per_gpu);
    } else if (budget_.is_host_memory) {
      finding.fix = fmt::format("raise the limit of each CPU rank: --memory {}MiB", get_required_bytes() / MiB + 1);
    } else {
      finding.fix = is_reference_ ? "raise --memory, or stop the other processes that nvidia-smi lists on the GPU"
                                  : describe_option_fix();
    }
    report_.findings.push_back(std::move(finding));
  }

  const BatchRequest& request_;
  const BatchSizePlanner& planner_;
  const BatchSearchResult& search_result_;
  const MemoryBudget& budget_;
  const ModelSummary& model_;
  bool is_reference_;
  Index batch_;  // The batch size whose memory breakdown is reported.
  MemoryPeak peak_;
  std::optional<Recommendation> recommendation_;
  std::optional<MemoryOptionsReport> options_report_;  // Set if `needs_memory_options()`.
  BatchSection section_;
  BatchReport report_;
};

}  // namespace

BatchReport make_batch_report(const BatchRequest& request, const BatchSizePlanner& planner,
                              const BatchSearchResult& search_result) {
  return BatchReportBuilder{request, planner, search_result}.build_report();
}

Index get_planned_batch_size(const BatchRequest& request, const BatchSizePlanner& planner) {
  const Index max_batch = planner.find_max_batch();
  return max_batch < request.batch_size.value_or(0) ? 0 : request.batch_size.value_or(max_batch);
}

std::optional<Finding> evaluate_training_precision(const TrainingConfig& training_config, int architecture) {
  if (training_config.get_compute_type() != DataType::bf16 || architecture >= min_bf16_architecture) return {};
  return Finding{
      .check = "batch.precision",
      .cause = Cause::gpu_architecture,
      .summary = "the GPU has no bf16 arithmetic",
      .evidence = {fmt::format("the GPU is sm_{}, and bf16 needs sm_{}", architecture, min_bf16_architecture)},
      .fix = "train with --precision fp16-mixed"};
}

void add_batch_report(BatchReport batch_report, Report& report, StageReport& stage, Findings& findings) {
  report.sections["batch"] = std::move(batch_report.section);
  stage.summary = std::move(batch_report.summary);
  stage.lines = std::move(batch_report.lines);
  findings.insert(findings.end(), batch_report.findings.begin(), batch_report.findings.end());
}

void finalize_standalone_stage(Report& report, Seconds elapsed) {
  report.findings = merge_findings(std::move(report.findings));
  StageReport& stage = report.stages.at(0);
  stage.name = "batch";
  stage.seconds = elapsed.count();
  stage.status = get_worst_status(report.findings);
  if (stage.status == Status::fail)
    stage.summary = std::ranges::find(report.findings, Severity::fail, &Finding::severity)->summary;
}

std::vector<std::string> format_recommendation(Accumulation accumulation, int rank_count,
                                               std::optional<Index> requested_global_batch, Index max_per_gpu) {
  const Index global_batch = accumulation.per_gpu * rank_count * accumulation.step_count;
  std::vector<std::string> lines;
  lines.push_back(
      fmt::format("recommended: {} per GPU x {}{} = a global batch of {}{}", format_integer(accumulation.per_gpu),
                  format_count(rank_count, "rank"),
                  requested_global_batch ? " x " + format_count(accumulation.step_count, "accumulation step") : "",
                  format_integer(global_batch),
                  requested_global_batch.value_or(global_batch) == global_batch
                      ? ""
                      : fmt::format(" ({} does not divide evenly)", format_integer(*requested_global_batch))));
  if (accumulation.step_count > 1 && needs_explanation(accumulation.per_gpu, max_per_gpu)) {
    lines.push_back(fmt::format(
        "  {} samples per GPU have no larger divisor that fits; another --global-batch may need fewer steps",
        format_integer(accumulation.per_gpu * accumulation.step_count)));
  }
  return lines;
}

}  // namespace gpucheck
