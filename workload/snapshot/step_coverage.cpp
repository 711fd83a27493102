#include "workload/snapshot/step_coverage.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <tuple>
#include <utility>

namespace gpucheck {
namespace {

/// A step frees some blocks of the previous one, such as its gradients. Each has a successor of the same size, which
/// the next step frees. An allocation that outlives the step and is no successor, such as optimizer state, is unique.
struct StepOverlap {
  std::vector<std::int32_t> predecessors;
  std::map<std::int32_t, std::int32_t> successors;  // By predecessor.
  std::set<std::int32_t> unique_allocations;
};

StepOverlap find_step_overlap(const Trace& trace, std::span<const Trace::Event> step) {
  const auto get_size_key = [&](std::int32_t allocation) {
    const Allocation& entry = trace.allocations[allocation];
    return std::tuple{entry.bytes.fixed, entry.bytes.per_sample, entry.stream};
  };
  std::set<std::int32_t> unique_allocations;
  std::vector<std::int32_t> predecessors;
  for (const auto [allocation, is_deallocation] : step) {
    if (!is_deallocation) {
      unique_allocations.insert(allocation);
    } else if (unique_allocations.erase(allocation) == 0) {
      predecessors.push_back(allocation);
    }
  }
  std::map<decltype(get_size_key(0)), std::vector<std::int32_t>> candidates_by_size;
  for (const std::int32_t allocation : unique_allocations)
    candidates_by_size[get_size_key(allocation)].push_back(allocation);
  std::ranges::sort(predecessors, std::greater{});
  std::map<std::int32_t, std::int32_t> successors;
  for (const std::int32_t predecessor : predecessors) {
    std::vector<std::int32_t>& candidates = candidates_by_size[get_size_key(predecessor)];
    if (candidates.empty()) continue;
    unique_allocations.erase(successors[predecessor] = candidates.back());
    candidates.pop_back();
  }
  return {std::move(predecessors), std::move(successors), std::move(unique_allocations)};
}

/// Returns the live bytes per sample after each number of events, from 0.
std::vector<Index> list_live_bytes_per_sample(const Trace& trace) {
  std::vector<Index> live_bytes{0};
  for (const auto [allocation, is_deallocation] : trace.events)
    live_bytes.push_back(live_bytes.back() +
                         (is_deallocation ? -1 : 1) * trace.allocations[allocation].bytes.per_sample);
  return live_bytes;
}

/// Of the peak's bytes per sample. Less than this, such as one batch of inputs, does not count as activations.
constexpr double negligible_activation_fraction = 0.01;
/// The growth of the permanent bytes that shows a first optimizer step. Gradients that are kept add only a third to the
/// weights and Adam's state. The state of SGD doubles the weights.
constexpr double min_state_ratio = 0.6;

}  // namespace

StepCoverage analyze_step_coverage(const Trace& trace) {
  constexpr double peak_fraction = 0.75;
  constexpr double trough_fraction = 0.5;
  constexpr double min_constant_growth_ratio = 1.01;
  double live_bytes_per_sample = 0;
  const auto apply_event = [&](Trace::Event event) {
    const auto bytes = static_cast<double>(trace.allocations[event.allocation].bytes.per_sample);
    return live_bytes_per_sample += event.is_deallocation ? -bytes : bytes;
  };
  double max_bytes_per_sample = 0;
  for (const Trace::Event event : trace.events)
    max_bytes_per_sample = std::max(max_bytes_per_sample, apply_event(event));

  StepCoverage coverage{.max_bytes_per_sample = max_bytes_per_sample};
  std::set<std::int32_t> late_allocations;
  double constant_bytes = 0, max_constant_bytes = 0, max_constant_bytes_before_peak = 0, first_peak_constant_bytes = 0;
  bool is_in_trough = true;
  live_bytes_per_sample = 0;
  double min_trough_bytes_per_sample = max_bytes_per_sample;
  for (std::size_t index = 0; index < trace.events.size(); ++index) {
    const Trace::Event event = trace.events[index];
    const AffineSize size = trace.allocations[event.allocation].bytes;
    if (size.per_sample == 0) {
      constant_bytes += static_cast<double>(event.is_deallocation ? -size.fixed : size.fixed);
      max_constant_bytes = std::max(max_constant_bytes, constant_bytes);
      if (!late_allocations.erase(event.allocation) && !event.is_deallocation)
        late_allocations.insert(event.allocation);
    } else if (apply_event(event) < trough_fraction * max_bytes_per_sample) {
      if (!std::exchange(is_in_trough, true)) {
        coverage.backward_ends.emplace_back();
        min_trough_bytes_per_sample = max_bytes_per_sample;
      }
      if (!coverage.backward_ends.empty() && live_bytes_per_sample < min_trough_bytes_per_sample) {
        min_trough_bytes_per_sample = live_bytes_per_sample;
        coverage.backward_ends.back() = index + 1;
      }
    } else if (live_bytes_per_sample >= peak_fraction * max_bytes_per_sample) {
      if (std::exchange(is_in_trough, false)) {
        if (++coverage.peak_count == 1) first_peak_constant_bytes = constant_bytes;
        coverage.constant_growth_bytes = constant_bytes - first_peak_constant_bytes;
      }
      late_allocations.clear();
      max_constant_bytes_before_peak = max_constant_bytes;
    }
  }
  if (coverage.peak_count > 0 && constant_bytes > min_constant_growth_ratio * max_constant_bytes_before_peak)
    coverage.late_allocations.assign(late_allocations.begin(), late_allocations.end());
  return coverage;
}

bool contains_entire_step(const Trace& trace, std::size_t initial_count, const StepCoverage& coverage) {
  if (coverage.backward_ends.empty()) return false;
  if (coverage.peak_count > 1) return true;
  // The only forward pass must start with no more live activations than the backward pass leaves.
  const std::vector<Index> live_bytes = list_live_bytes_per_sample(trace);
  const auto first_recorded = live_bytes.begin() + static_cast<std::ptrdiff_t>(initial_count);
  const Index start_bytes = *std::min_element(first_recorded, std::max_element(first_recorded, live_bytes.end()) + 1);
  const Index end_bytes = live_bytes[coverage.backward_ends.front()];
  return coverage.backward_ends.front() > initial_count &&
         static_cast<double>(start_bytes - end_bytes) <= negligible_activation_fraction * coverage.max_bytes_per_sample;
}

bool contains_first_step(const AllocatorHistory& history, const Trace& trace, const StepCoverage& coverage) {
  // The optimizer state, or at least the cuBLAS workspace of the backward thread. No later step keeps that much.
  constexpr double min_constant_growth_bytes = MiB;
  if (history.initial_count == 0) return true;
  Index initial_live_bytes = 0, freed_initial_bytes_per_sample = 0;
  for (const auto [allocation, is_deallocation] : trace.events) {
    if (std::cmp_greater_equal(allocation, history.initial_count)) continue;
    if (is_deallocation) {
      freed_initial_bytes_per_sample += trace.allocations[allocation].bytes.per_sample;
    } else {
      initial_live_bytes += history.trace.allocations[allocation].bytes.fixed;
    }
  }
  const bool has_initial_activations = static_cast<double>(freed_initial_bytes_per_sample) >
                                       negligible_activation_fraction * coverage.max_bytes_per_sample;
  // An earlier step leaves its peak in the cache, unless torch.cuda.empty_cache() was called.
  const bool has_initial_cache =
      2 * (history.initial_reserved_bytes - initial_live_bytes) > history.peak_reserved_bytes - initial_live_bytes;
  if (has_initial_activations || has_initial_cache) return false;
  if (coverage.peak_count > 1) return coverage.constant_growth_bytes >= min_constant_growth_bytes;
  Index state_bytes = 0;
  for (const std::int32_t allocation : coverage.late_allocations)
    state_bytes += trace.allocations[allocation].bytes.fixed;
  return static_cast<double>(state_bytes) >= min_state_ratio * static_cast<double>(initial_live_bytes);
}

std::optional<Trace> reconstruct_first_step(const Trace& trace, std::size_t initial_count,
                                            const StepCoverage& coverage) {
  if (coverage.backward_ends.empty() || initial_count == 0) return std::nullopt;
  const std::size_t backward_end = coverage.backward_ends.front();
  std::vector<bool> is_freed(trace.allocations.size());
  for (const auto [allocation, is_deallocation] : trace.events) is_freed[allocation] = is_deallocation;
  double earlier_bytes = 0;
  double later_bytes = 0;
  std::map<Index, int> counts_by_size;
  std::vector<bool> is_state(trace.allocations.size());
  for (std::size_t index = 0; index < trace.events.size(); ++index) {
    const std::int32_t allocation = trace.events[index].allocation;
    const AffineSize size = trace.allocations[allocation].bytes;
    if (is_freed[allocation] || size.per_sample > 0) continue;
    (index < backward_end ? earlier_bytes : later_bytes) += static_cast<double>(size.fixed);
    is_state[allocation] = index < backward_end && counts_by_size[size.fixed]++ % 3 != 0;
  }
  if (later_bytes >= min_state_ratio * earlier_bytes) return std::nullopt;

  Trace result = trace;
  std::ranges::stable_partition(std::span{result.events}.first(backward_end),
                                [&](Trace::Event event) { return !is_state[event.allocation]; });
  // A first step has no outputs of a previous one. A single step keeps them, because it will be repeated.
  std::erase_if(result.events, [&](Trace::Event event) {
    return coverage.backward_ends.size() > 1 && std::cmp_less(event.allocation, initial_count) &&
           is_freed[event.allocation];
  });
  return result;
}

std::optional<Trace> repeat_last_step(const Trace& trace, std::size_t initial_count, int repeat_count) {
  const std::vector<std::size_t> backward_ends = analyze_step_coverage(trace).backward_ends;
  if (backward_ends.empty()) return std::nullopt;
  const auto is_recorded = [&](Trace::Event event) {
    return event.is_deallocation || std::cmp_greater_equal(event.allocation, initial_count);
  };
  const bool is_single_step = backward_ends.size() == 1;
  const auto first_event = trace.events.begin();
  const std::span step{
      is_single_step ? std::ranges::find_if(trace.events, is_recorded) : first_event + backward_ends.end()[-2],
      is_single_step ? trace.events.end() : first_event + backward_ends.back()};

  const auto [predecessors, successors, unique_allocations] = find_step_overlap(trace, step);

  // The copies reuse the allocation indices. A predecessor and its successor exchange theirs in every other step.
  std::map<std::int32_t, std::int32_t> exchanged_indices = successors;
  for (const auto& [predecessor, successor] : successors) exchanged_indices[successor] = predecessor;
  const std::set<std::int32_t> all_predecessors{predecessors.begin(), predecessors.end()};
  Trace result = trace;
  if (!is_single_step) result.events.resize(backward_ends.back());
  // An output that has no recorded predecessor is assumed to be freed when the next step has allocated its own.
  std::map<std::int32_t, std::int32_t> output_copies;
  for (const std::int32_t allocation : unique_allocations) {
    if (trace.allocations[allocation].bytes.per_sample == 0) continue;
    output_copies[allocation] = static_cast<std::int32_t>(result.allocations.size());
    result.allocations.push_back(trace.allocations[allocation]);
  }
  for (int repetition = 0; repetition < repeat_count; ++repetition) {
    for (const auto [allocation, is_deallocation] : step) {
      const auto exchanged = exchanged_indices.find(allocation);
      if (exchanged != exchanged_indices.end()) {
        result.events.push_back({repetition % 2 == 0 ? exchanged->second : allocation, is_deallocation});
      } else if (const auto copy = output_copies.find(allocation); copy != output_copies.end()) {
        const bool allocates_copy = repetition % 2 == 0;
        result.events.push_back({allocates_copy ? copy->second : allocation, false});
        result.events.push_back({allocates_copy ? allocation : copy->second, true});
      } else if (!unique_allocations.contains(allocation) && !all_predecessors.contains(allocation)) {
        result.events.push_back({allocation, is_deallocation});
      }
    }
  }
  return result;
}

void move_allocations_to_start(Trace& trace, const std::vector<std::int32_t>& allocations) {
  std::vector<bool> is_moved(trace.allocations.size());
  for (const std::int32_t allocation : allocations) is_moved[allocation] = true;
  std::ranges::stable_partition(trace.events, [&](Trace::Event event) -> bool { return is_moved[event.allocation]; });
}

}  // namespace gpucheck
