#include "workload/snapshot/memory_prediction.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/usage_error.hpp"
#include "workload/memory/memory_plan.hpp"
#include "workload/snapshot/step_coverage.hpp"

namespace gpucheck {
namespace {

constexpr std::int64_t unlimited_replay_bytes = std::int64_t{1} << 44;

std::int64_t compute_live_peak_bytes(const FittedHistory& fit, Index batch) {
  return MemoryPlan{fit.make_trace(batch)}.compute_peak(batch).total_bytes;
}

struct AnalyzedHistory {
  BatchHistory source;
  FittedHistory fit;
  StepCoverage coverage;
};

/// Throws UsageError unless each history contains a step. A GPU on which nothing depends on the batch size has none.
void require_entire_steps(std::span<const AnalyzedHistory> histories) {
  // In a short history, temporary tensors that were matched incorrectly can resemble a small step.
  constexpr double min_peak_fraction = 0.75;
  double max_bytes_per_sample = 0;
  for (const AnalyzedHistory& entry : histories)
    max_bytes_per_sample = std::max(max_bytes_per_sample, entry.coverage.max_bytes_per_sample);
  // The shortest history is the cause if another one seems to lack a step too.
  const auto count_events = [](const AnalyzedHistory& entry) {
    return entry.fit.trace.events.size() - entry.fit.initial_count;
  };
  const auto has_step = [&](const AnalyzedHistory& entry) {
    if (max_bytes_per_sample == 0) return entry.fit.initial_count == 0;
    return entry.coverage.max_bytes_per_sample >= min_peak_fraction * max_bytes_per_sample &&
           contains_entire_step(entry.fit.trace, entry.fit.initial_count, entry.coverage);
  };
  if (std::ranges::all_of(histories, has_step)) return;
  const AnalyzedHistory& shortest = *std::ranges::min_element(histories, {}, count_events);
  throw UsageError{fmt::format(
      "the history at a batch of {} does not contain an entire forward and backward pass{}", shortest.source.batch,
      shortest.source.history->exhausted_capacity_bytes ? ", because it ran out of memory" : "")};
}

}  // namespace

MemoryPrediction::MemoryPrediction(const HistoriesByBatch& histories, Index min_reference_batch,
                                   AllocatorConfig allocator)
    : allocator_{allocator} {
  const auto& [first_batch, first_histories] = *histories.begin();
  for (const auto& [batch, device_histories] : histories) {
    if (device_histories.size() != first_histories.size()) {
      throw UsageError{fmt::format("the number of GPUs with allocations is {} at a batch of {}, but {} at {}",
                                   first_histories.size(), first_batch, device_histories.size(), batch)};
    }
    for (const AllocatorHistory& history : device_histories) {
      if (history.has_expandable_segments) allocator_.has_expandable_segments = true;
      if (history.exhausted_capacity_bytes) failures_.emplace_back(batch, *history.exhausted_capacity_bytes);
    }
  }
  for (std::size_t device = 0; device < first_histories.size(); ++device) {
    std::vector<BatchHistory> device_histories;
    for (const auto& [batch, all_histories] : histories) device_histories.push_back({batch, &all_histories[device]});
    add_device(device_histories, min_reference_batch);
  }
  // The original events stay, because they may end with something other than a step, such as an evaluation.
  constexpr int repeated_step_count = 4;
  for (std::size_t index = fits_.size(); index-- > 0;) {
    if (auto trace = repeat_last_step(fits_[index].trace, fits_[index].initial_count, repeated_step_count))
      fits_.push_back({std::move(*trace), fits_[index].quadratic_sizes});
  }
}

void MemoryPrediction::add_device(std::span<const BatchHistory> histories, Index min_reference_batch) {
  if (std::ranges::all_of(histories,
                          [](BatchHistory entry) { return entry.history->exhausted_capacity_bytes.has_value(); }))
    throw UsageError{"every snapshot ends with an out-of-memory error, before the peak"};
  std::vector<AnalyzedHistory> analyzed;
  for (std::size_t index = 0; index < histories.size(); ++index) {
    if (histories[index].batch < min_reference_batch) continue;
    AnalyzedHistory& entry =
        analyzed.emplace_back(AnalyzedHistory{histories[index], fit_history(histories, index), {}});
    entry.coverage = analyze_step_coverage(entry.fit.trace);
  }
  require_entire_steps(analyzed);
  const bool has_steady_state = std::ranges::any_of(analyzed, [](const AnalyzedHistory& entry) {
    return entry.coverage.peak_count > 1 && entry.coverage.late_allocations.empty();
  });
  for (auto& [source, fit, coverage] : analyzed) {
    caveats_.has_second_pass = caveats_.has_second_pass || coverage.peak_count > 1;
    caveats_.is_unaligned = caveats_.is_unaligned || !fit.is_aligned;
    caveats_.has_variable_lengths = caveats_.has_variable_lengths || fit.has_variable_lengths;
    if (!contains_first_step(*source.history, fit.trace, coverage)) {
      caveats_.batch_without_first_step = source.batch;
      if (auto trace = reconstruct_first_step(fit.trace, fit.initial_count, coverage))
        fits_.push_back({std::move(*trace), fit.quadratic_sizes, fit.initial_count});
    }
    if (!has_steady_state && !coverage.late_allocations.empty()) {
      caveats_.assumes_next_step = true;
      move_allocations_to_start(fits_.emplace_back(fit).trace, coverage.late_allocations);
    }
    fits_.push_back(std::move(fit));
  }
}

bool MemoryPrediction::depends_on_batch_size() const {
  return std::ranges::any_of(fits_, [](const FittedHistory& fit) {
    return std::ranges::any_of(fit.trace.allocations,
                               [](const Allocation& entry) { return entry.bytes.per_sample > 0; });
  });
}

std::int64_t MemoryPrediction::compute_peak_bytes(Index batch) const {
  std::int64_t peak_bytes = 0;
  for (const FittedHistory& fit : fits_) peak_bytes = std::max(peak_bytes, compute_live_peak_bytes(fit, batch));
  return peak_bytes;
}

bool MemoryPrediction::can_fit_batch(Index batch, AllocatorCapacity capacity) const {
  if (capacity.headroom_bytes > 0 &&
      !can_fit_batch(batch, {capacity.bytes - capacity.headroom_bytes, capacity.releases_cache}))
    return false;
  for (const auto& [failed_batch, failed_capacity_bytes] : failures_) {
    if (batch >= failed_batch && capacity.bytes <= failed_capacity_bytes) return false;
  }
  const std::int64_t driver_bytes = capacity.releases_cache ? capacity.bytes : unlimited_replay_bytes;
  return capacity.bytes > 0 && std::ranges::all_of(fits_, [&](const FittedHistory& fit) {
           const auto reserved_bytes = replay_allocations(fit.make_trace(batch), batch, driver_bytes, allocator_);
           return reserved_bytes && *reserved_bytes <= capacity.bytes;
         });
}

Index MemoryPrediction::find_max_batch(const BatchRange& range, Index max_batch, AllocatorCapacity capacity) const {
  constexpr Index descent_divisor = 200;
  for (const FittedHistory& fit : fits_) {
    // Doubling keeps the sums of a trace with millions of allocations far from an overflow.
    Index max_fitting = 0;
    for (Index min_failing = max_batch + 1; max_fitting + 1 < min_failing;) {
      const Index batch = std::min(2 * max_fitting + 1, (max_fitting + min_failing) / 2);
      (compute_live_peak_bytes(fit, batch) <= capacity.bytes ? max_fitting : min_failing) = batch;
    }
    max_batch = max_fitting;
  }
  // With fragmentation, success is not monotonic in the batch size, so the search descends instead of bisecting.
  Index batch = range.round_down_batch(max_batch);
  while (batch > 0 && !can_fit_batch(batch, capacity))
    batch = range.round_down_batch(batch - 1 - batch / descent_divisor);
  return batch;
}

Index MemoryPrediction::find_safe_batch(const BatchRange& range, Index max_batch, AllocatorCapacity capacity) const {
  constexpr double safe_fraction = 0.96;
  const auto batch = static_cast<double>(max_batch);
  if (max_batch == range.get_last_size() && can_fit_batch(std::llround(batch / safe_fraction), capacity))
    return max_batch;
  const Index step_count = std::llround(safe_fraction * batch / static_cast<double>(range.step));
  return find_max_batch(range, std::max(range.get_first_size(), step_count * range.step), capacity);
}

}  // namespace gpucheck
