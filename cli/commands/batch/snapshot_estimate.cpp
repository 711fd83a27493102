#include "cli/commands/batch/snapshot_estimate.hpp"

#include "base/text.hpp"
#include "checks/batch/batch_report.hpp"
#include "workload/gpu_capacity.hpp"
#include "workload/snapshot/memory_prediction.hpp"

namespace gpucheck {

GPUCHECK_REPORT_JSON(SnapshotFile, (batch, "batch"), (path, "path"))

namespace {

struct SnapshotWorkload {
  std::vector<SnapshotFile> snapshots;
  int rank_count = 1;
};
GPUCHECK_REPORT_JSON(SnapshotWorkload, (snapshots, "snapshots"), (rank_count, "ranks"))

struct SnapshotMemory {
  Index batch_size = 0;
  std::int64_t context_bytes = 0, total_bytes = 0, available_bytes = 0;
};
GPUCHECK_REPORT_JSON(SnapshotMemory, (batch_size, "batch"), (context_bytes, "context_and_libraries_bytes"),
                     (total_bytes, "total_bytes"), (available_bytes, "available_bytes"))

/// The "batch" section of the report, for --snapshot.
struct SnapshotSection {
  SnapshotWorkload workload;
  Engine engine = Engine::snapshot;
  bool is_estimate = true;
  std::vector<std::string> assumptions;
  std::optional<Index> max_per_gpu, recommended_per_gpu, accumulation_steps, global_batch;
  SnapshotMemory memory;
};
GPUCHECK_REPORT_JSON(SnapshotSection, (workload, "workload"), (engine, "engine"), (is_estimate, "estimate"),
                     (assumptions, "assumptions"), (max_per_gpu, "max_per_gpu"),
                     (recommended_per_gpu, "recommended_per_gpu"), (accumulation_steps, "accumulation_steps"),
                     (global_batch, "global_batch"), (memory, "memory"))

std::int64_t get_snapshot_target_bytes(const Settings& settings, const BatchOptions& options) {
  constexpr std::int64_t max_memory_bytes = std::int64_t{1} << 43;
  if (settings.memory_bytes) return std::min(*settings.memory_bytes, max_memory_bytes);
  const std::string& gpu = options.target_gpus.at(0).name;
  if (const auto memory_bytes = find_gpu_memory_bytes(gpu)) return *memory_bytes;
  throw UsageError{fmt::format("--target-gpu: the memory of '{}' is not known; add --memory", gpu)};
}

HistoriesByBatch read_snapshot_files(std::span<const SnapshotFile> files) {
  HistoriesByBatch histories;
  for (const auto& [batch, path] : files) {
    std::vector<AllocatorHistory> file_histories = read_memory_snapshot(path);
    if (file_histories.empty()) throw UsageError{fmt::format("{} has no GPU allocations", path)};
    std::ranges::move(file_histories, std::back_inserter(histories[batch]));
  }
  return histories;
}

/// No trial confirms this prediction, so it throws UsageError unless `histories` determine the peak.
MemoryPrediction predict_from_snapshots(const HistoriesByBatch& histories, AllocatorConfig allocator) {
  try {
    MemoryPrediction prediction{histories, 0, allocator};
    const PredictionCaveats& caveats = prediction.get_caveats();
    // One such history is enough, because the others' first steps would be matched with the events of a later step.
    if (const std::optional<Index> batch = caveats.batch_without_first_step) {
      throw UsageError{fmt::format(
          "the history at a batch of {} lacks the start of the first training step, which causes most fragmentation",
          *batch)};
    }
    if (!caveats.has_second_pass && prediction.depends_on_batch_size())
      throw UsageError{"no history contains a second training step"};
    if (caveats.is_unaligned && !caveats.has_variable_lengths) {
      throw UsageError{
          "over 10% of the variable bytes have no counterpart in another snapshot, or grow faster than linearly"};
    }
    return prediction;
  } catch (const UsageError& error) {
    throw UsageError{
        fmt::format("the snapshots do not determine the peak memory: {}. Record the first three steps at two batch "
                    "sizes above 1 that fit: "
                    "call torch.cuda.memory._record_memory_history() before the model is loaded, without max_entries. "
                    "Or search with: gpucheck batch -- COMMAND",
                    error.what())};
  }
}

Finding make_variable_lengths_finding() {
  return {.check = "batch.snapshot",
          .severity = Severity::warn,
          .summary = "the sample lengths differ between the snapshots",
          .evidence = {"the result is for the longest recorded samples, and a larger batch may contain longer ones"},
          .fix = "record each snapshot with samples that are padded to the maximum length"};
}

class SnapshotEstimate {
 public:
  SnapshotEstimate(const Settings& settings, const BatchOptions& options, const HistoriesByBatch& histories)
      : batch_{settings.batch},
        range_{batch_.batch_size ? BatchRange{*batch_.batch_size, *batch_.batch_size} : batch_.range},
        prediction_{predict_from_snapshots(histories, batch_.allocator)},
        section_{.workload = {options.snapshots, options.rank_count.value_or(1)}} {
    const int gpu_count = static_cast<int>(histories.begin()->second.size());
    section_.memory.available_bytes = get_snapshot_target_bytes(settings, options);
    // The cuBLAS workspaces are allocations in the snapshots.
    section_.memory.context_bytes = estimate_context_bytes(std::max(section_.workload.rank_count, gpu_count));
    capacity_.bytes = section_.memory.available_bytes - section_.memory.context_bytes;
    if (!prediction_.depends_on_batch_size())
      throw UsageError{"no allocation in the snapshots grows with the batch size; check each BATCH of --snapshot"};
    if (prediction_.get_caveats().has_variable_lengths) report_.findings.push_back(make_variable_lengths_finding());
  }

  BatchReport make_report() && {
    const Index max_batch = prediction_.find_max_batch(range_, range_.max_size, capacity_);
    if (!batch_.batch_size || max_batch == 0) section_.max_per_gpu = max_batch;
    report_.summary = batch_.batch_size ? fmt::format("estimate: a batch of {} fits", format_integer(max_batch))
                                        : fmt::format("estimate: largest batch {} per GPU{}", format_integer(max_batch),
                                                      max_batch == range_.get_last_size() ? " (--max-batch)" : "");
    report_assumptions();
    if (max_batch > 0 && !batch_.batch_size) report_recommendation(max_batch);
    report_memory(std::max(max_batch, range_.get_first_size()));
    if (max_batch == 0) {
      report_.findings.push_back(
          {.check = "batch.memory",
           .cause = Cause::gpu_memory,
           .summary = fmt::format("a batch of {} does not fit", format_integer(range_.get_first_size())),
           .evidence = {report_.lines.back()},
           .fix = "use a smaller batch or shorter sequences, mixed precision, checkpointing or sharding"});
    }
    report_.lines.emplace_back("an estimate from memory snapshots, with fragmentation: nothing was run");
    report_.section = section_;
    return std::move(report_);
  }

 private:
  void report_assumptions() {
    section_.assumptions = {"the snapshots contain the longest samples, and an optimizer step",
                            fmt::format("{} outside PyTorch's allocator, for the CUDA context and the libraries",
                                        format_size(section_.memory.context_bytes))};
    if (prediction_.get_caveats().assumes_next_step)
      section_.assumptions.emplace_back("what the only recorded step leaves allocated stays so during the next step");
    if (batch_.global_batch)
      section_.assumptions.emplace_back("the snapshots were recorded with gradient accumulation");
    for (const std::string& assumption : section_.assumptions) report_.lines.push_back("assumes " + assumption);
  }

  void report_recommendation(Index max_batch) {
    constexpr std::int64_t headroom_divisor = 100;  // The context's size is assumed.
    const AllocatorCapacity usable{.bytes = capacity_.bytes, .headroom_bytes = capacity_.bytes / headroom_divisor};
    const int rank_count = section_.workload.rank_count;
    const auto split_global_batch = [&](Index batch) {
      batch = std::max(batch, range_.get_first_size());
      return batch_.global_batch ? plan_accumulation(*batch_.global_batch, rank_count, batch, range_)
                                 : Accumulation{batch, 1};
    };
    Accumulation accumulation = split_global_batch(prediction_.find_safe_batch(range_, max_batch, usable));
    while (accumulation.per_gpu > range_.get_first_size() && !prediction_.can_fit_batch(accumulation.per_gpu, usable))
      accumulation = split_global_batch(prediction_.find_max_batch(range_, accumulation.per_gpu - 1, usable));
    if (!prediction_.can_fit_batch(accumulation.per_gpu, usable)) {
      report_.findings.push_back(
          {.check = "batch.fragmentation",
           .severity = Severity::warn,
           .cause = Cause::gpu_memory,
           .summary = fmt::format("a batch of {} leaves less than 1% of the memory free", accumulation.per_gpu),
           .fix = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"});
    }
    report_.summary += fmt::format("; use {}", format_integer(accumulation.per_gpu));
    section_.recommended_per_gpu = accumulation.per_gpu;
    section_.accumulation_steps = accumulation.step_count;
    section_.global_batch = accumulation.per_gpu * rank_count * accumulation.step_count;
    std::ranges::move(format_recommendation(accumulation, rank_count, batch_.global_batch, max_batch),
                      std::back_inserter(report_.lines));
  }

  void report_memory(Index batch) {
    SnapshotMemory& memory = section_.memory;
    memory.batch_size = batch;
    memory.total_bytes = prediction_.compute_peak_bytes(batch) + memory.context_bytes;
    report_.lines.push_back(fmt::format("a batch of {} peaks at {} of {}, before fragmentation", format_integer(batch),
                                        format_size(memory.total_bytes), format_size(memory.available_bytes)));
  }

  const BatchRequest& batch_;
  BatchRange range_;
  MemoryPrediction prediction_;
  AllocatorCapacity capacity_;
  SnapshotSection section_;
  BatchReport report_;
};

}  // namespace

Report estimate_from_snapshots(const Settings& settings, const BatchOptions& options) {
  const auto start = Clock::now();
  static_cast<void>(get_snapshot_target_bytes(settings, options));  // Rejects an unknown GPU before the files are read.
  Report report{.stages = {{}}};
  add_batch_report(SnapshotEstimate{settings, options, read_snapshot_files(options.snapshots)}.make_report(), report,
                   report.stages[0], report.findings);
  finalize_standalone_stage(report, get_elapsed_time(start));
  return report;
}

}  // namespace gpucheck
