#include "workload/snapshot/history_fit.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "workload/snapshot/history_alignment.hpp"
#include "workload/trace_fit.hpp"

namespace gpucheck {
namespace {

/// The sizes that the reference's allocations have at another batch size.
struct SizeComparison {
  const Trace& reference;
  double batch_ratio;
  std::vector<std::optional<Index>> sizes;

  [[nodiscard]] Index get_reference_bytes(std::size_t index) const { return reference.allocations[index].bytes.fixed; }
  [[nodiscard]] bool has_ratio(std::size_t index, double ratio) const {
    return sizes[index] && has_size_ratio(get_reference_bytes(index), *sizes[index], ratio);
  }
  [[nodiscard]] bool is_quadratic(std::size_t index) const { return has_ratio(index, batch_ratio * batch_ratio); }
  /// True if the allocation has a counterpart, but is not constant, proportional or quadratic.
  [[nodiscard]] bool is_irregular(std::size_t index) const {
    return sizes[index] && !has_ratio(index, 1) && !has_ratio(index, batch_ratio) && !is_quadratic(index);
  }
  [[nodiscard]] double get_size_ratio(std::size_t index) const {
    return static_cast<double>(*sizes[index]) / static_cast<double>(std::max<Index>(1, get_reference_bytes(index)));
  }

  /// If batches are padded to their longest sample, the sizes change with the token count. Then several different sizes
  /// have the same irregular ratio, which affine sizes do not.
  [[nodiscard]] bool has_variable_lengths() const {
    constexpr std::size_t min_size_count = 3;
    constexpr double min_deviation = 0.02;  // A sequence that is one token shorter has no effect.
    std::map<double, std::set<Index>> sizes_by_ratio;
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      if (!is_irregular(index) || std::abs(get_size_ratio(index) / batch_ratio - 1) < min_deviation) continue;
      std::set<Index>& reference_sizes = sizes_by_ratio[get_size_ratio(index)];
      reference_sizes.insert(get_reference_bytes(index));
      if (reference_sizes.size() >= min_size_count) return true;
    }
    return false;
  }

  /// An irregular counterpart can be an error of the alignment. It is kept if it grows with the batch size, and most
  /// variable allocations of both sizes agree. Otherwise it is replaced, as a missing one is, if its size has only one.
  void correct_irregular_sizes() {
    std::map<Index, Index> reference_counts, other_counts;
    std::map<std::pair<Index, Index>, Index> pair_counts;
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      if (!sizes[index] || has_ratio(index, 1)) continue;
      ++reference_counts[get_reference_bytes(index)];
      ++other_counts[*sizes[index]];
      ++pair_counts[{get_reference_bytes(index), *sizes[index]}];
    }
    std::map<Index, std::set<Index>> counterparts;
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      const Index bytes = get_reference_bytes(index);
      if (is_irregular(index)) {
        const Index other_bytes = *sizes[index];
        const bool is_usual =
            2 * pair_counts[{bytes, other_bytes}] > std::max(reference_counts[bytes], other_counts[other_bytes]);
        if (!is_usual || (other_bytes > bytes) != (batch_ratio > 1)) sizes[index].reset();
      }
      if (sizes[index]) counterparts[bytes].insert(*sizes[index]);
    }
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      const std::set<Index>& candidates = counterparts[get_reference_bytes(index)];
      if (!sizes[index] && candidates.size() == 1) sizes[index] = *candidates.begin();
    }
  }

  /// True if a line through the two sizes may be too low, or if there is no counterpart.
  [[nodiscard]] bool is_unexplained(std::size_t index) const {
    constexpr double max_exponent = 1.2;
    return !sizes[index] ||
           (is_irregular(index) && std::log(get_size_ratio(index)) / std::log(batch_ratio) > max_exponent);
  }

  [[nodiscard]] bool is_aligned() const {
    constexpr double max_unexplained_fraction = 0.1;
    double variable_bytes = 0;
    double unexplained_bytes = 0;
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      if (!has_ratio(index, 1)) variable_bytes += static_cast<double>(get_reference_bytes(index));
      if (is_unexplained(index)) unexplained_bytes += static_cast<double>(get_reference_bytes(index));
    }
    return unexplained_bytes <= max_unexplained_fraction * variable_bytes;
  }
};

}  // namespace

Trace FittedHistory::make_trace(Index batch) const {
  Trace result = trace;
  const auto squared_batch = static_cast<double>(batch) * static_cast<double>(batch);
  for (const auto [allocation, coefficient] : quadratic_sizes)
    result.allocations[allocation].bytes = {scale_size(1, coefficient * squared_batch), 0};
  return result;
}

FittedHistory fit_history(std::span<const BatchHistory> histories, std::size_t reference_index) {
  const auto [reference_batch, reference] = histories[reference_index];
  const std::size_t allocation_count = reference->trace.allocations.size();
  FittedHistory fitted{.initial_count = reference->initial_count};
  std::vector<RecordedTrace> recordings;
  std::vector<bool> is_quadratic(allocation_count, true);
  std::map<std::size_t, Index> max_bytes_per_sample;  // For the allocations that depend on a variable length.
  for (const auto [batch, history] : histories) {
    Trace& trace = recordings.emplace_back(RecordedTrace{batch, reference->trace}).trace;
    if (batch == reference_batch) continue;
    const double batch_ratio = static_cast<double>(batch) / static_cast<double>(reference_batch);
    SizeComparison comparison{reference->trace, batch_ratio, match_allocation_sizes(*reference, *history, batch_ratio)};
    // A history that ends out of memory lacks many allocations, and a similar one is then no counterpart.
    for (std::size_t index = 0; index < allocation_count && history->exhausted_capacity_bytes; ++index) {
      if (comparison.is_irregular(index)) comparison.sizes[index].reset();
    }
    const bool has_variable_lengths = comparison.has_variable_lengths();
    if (!has_variable_lengths) comparison.correct_irregular_sizes();
    fitted.has_variable_lengths = fitted.has_variable_lengths || has_variable_lengths;
    fitted.is_aligned = fitted.is_aligned && comparison.is_aligned();
    for (std::size_t index = 0; index < allocation_count; ++index) {
      Index& bytes = trace.allocations[index].bytes.fixed;
      if (has_variable_lengths && comparison.is_irregular(index)) {
        max_bytes_per_sample[index] =
            std::max({max_bytes_per_sample[index], bytes / reference_batch, *comparison.sizes[index] / batch});
      }
      is_quadratic[index] = is_quadratic[index] && comparison.is_quadratic(index);
      bytes = comparison.sizes[index].value_or(scale_size(bytes, batch_ratio));
    }
  }
  fitted.trace = fit_traces(recordings, /*tolerance_bytes=*/1).trace;
  for (const auto& [index, bytes] : max_bytes_per_sample) fitted.trace.allocations[index].bytes = {0, bytes + 1};
  for (std::size_t index = 0; index < allocation_count; ++index) {
    if (!is_quadratic[index]) continue;
    const auto bytes = static_cast<double>(reference->trace.allocations[index].bytes.fixed);
    fitted.quadratic_sizes.push_back({index, bytes / static_cast<double>(reference_batch * reference_batch)});
  }
  return fitted;
}

}  // namespace gpucheck
