#include "workload/memory/block_repetition.hpp"

#include <algorithm>

#include "workload/training/model/graph.hpp"

namespace gpucheck {
namespace {

/// Compares the properties of two nodes that can differ within a stack of blocks.
bool have_equal_allocations(const Node& a, const Node& b) {
  if (a.layer.index() != b.layer.index() || a.shape.rows != b.shape.rows || a.shape.columns != b.shape.columns)
    return false;
  const auto* attention = std::get_if<layers::Attention>(&a.layer);
  if (attention == nullptr) return true;
  const layers::AttentionOptions& options = std::get<layers::Attention>(b.layer).options;
  return attention->options.window == options.window &&
         attention->options.has_sliding_window == options.has_sliding_window;
}

bool repeats_previous_block(const Graph& graph, std::size_t index) {
  const auto get_nodes = [&](Block block) {
    return std::span{graph.nodes}.subspan(block.begin, block.end - block.begin);
  };
  const Block previous = graph.blocks[index - 1];
  const Block current = graph.blocks[index];
  return previous.end == current.begin &&
         std::ranges::equal(get_nodes(previous), get_nodes(current), have_equal_allocations);
}

/// Returns the events from the marker of `kind` for `block` up to the next marker of that kind.
std::span<const PassEvent> find_block_events(std::span<const PassEvent> events, PassEvent::Kind kind,
                                             std::int32_t block) {
  const auto begin =
      std::ranges::find_if(events, [&](const PassEvent& event) { return event.kind == kind && event.index == block; });
  return {begin, std::ranges::find(begin + 1, events.end(), kind, &PassEvent::kind)};
}

/// The allocations that the recorded block makes in one direction. Allocations are numbered in chronological order.
struct AllocationRange {
  explicit AllocationRange(std::span<const PassEvent> events)
      : count{static_cast<std::int32_t>(std::ranges::count(events, PassEvent::Kind::allocate, &PassEvent::kind))},
        first{count == 0 ? 0 : std::ranges::find(events, PassEvent::Kind::allocate, &PassEvent::kind)->index} {}

  [[nodiscard]] std::int32_t get_end() const { return first + count; }
  [[nodiscard]] bool contains(std::int32_t index) const { return index >= first && index < first + count; }
  [[nodiscard]] bool is_adjacent(std::int32_t index) const {
    return index >= first - count && index < first + 2 * count;
  }

  std::int32_t count, first;
};

/// Copy 0 is the recorded block, and copy `skipped_count` is the last skipped block.
class RunExpander {
 public:
  RunExpander(std::span<const PassEvent> events, const BlockRun& run)
      : run_{run},
        next_block_{run.recorded_block + run.skipped_count + 1},
        forward_{find_block_events(events, PassEvent::Kind::begin_block_forward, run.recorded_block)},
        backward_{find_block_events(events, PassEvent::Kind::begin_block_backward, run.recorded_block)},
        parameter_stride_{(find_first_gradient(events, next_block_) - find_first_gradient(events, run.recorded_block)) /
                          (run.skipped_count + 1)} {}

  [[nodiscard]] std::vector<Allocation> expand_allocations(std::span<const Allocation> allocations) const {
    std::vector<Allocation> result;
    result.reserve(allocations.size() + std::size_t{1} * run_.skipped_count * (forward_.count + backward_.count));
    auto position = allocations.begin();
    for (const AllocationRange& range : {forward_, backward_}) {
      if (range.count == 0) continue;
      const auto repeated = allocations.subspan(range.first, range.count);
      result.insert(result.end(), std::exchange(position, repeated.end()), repeated.end());
      for (int copy = 0; copy < run_.skipped_count; ++copy)
        result.insert(result.end(), repeated.begin(), repeated.end());
    }
    result.insert(result.end(), position, allocations.end());
    return result;
  }

  [[nodiscard]] std::vector<std::int32_t> expand_outputs(std::span<const std::int32_t> outputs) const {
    std::vector<std::int32_t> result;
    for (const std::int32_t index : outputs)
      visit_copies(index, std::nullopt, [&](std::int32_t new_index) { result.push_back(new_index); });
    return result;
  }

  /// If `is_peak_only`, the copies between the first and the last omit the allocations that they free themselves. The
  /// live bytes at each event are a linear function of the copy's index, so the peak is in the first or the last.
  [[nodiscard]] std::vector<PassEvent> expand_events(std::span<const PassEvent> events, bool is_peak_only) const {
    using enum PassEvent::Kind;
    std::vector<PassEvent> result;
    std::optional<std::int32_t> adjacent_copy;  // Set within the blocks before and after the copies.
    for (std::size_t position = 0; position < events.size(); ++position) {
      const PassEvent& event = events[position];
      const bool begins_block = event.kind == begin_block_forward || event.kind == begin_block_backward;
      if (begins_block && event.index == run_.recorded_block) {
        const auto block_events = find_block_events(events.subspan(position), event.kind, event.index);
        append_copies(block_events, is_peak_only, result);
        position += block_events.size() - 1;
      } else if (has_allocation(event)) {
        visit_copies(event.index, adjacent_copy, [&](std::int32_t index) {
          result.push_back({event.kind, index, event.parameter});
        });
      } else {
        if (begins_block) adjacent_copy = find_adjacent_copy(event.index);
        result.push_back(event);
      }
    }
    return result;
  }

 private:
  static bool has_allocation(const PassEvent& event) { return event.kind <= PassEvent::Kind::store_gradient; }

  /// Returns the first parameter whose gradient `block` stores, or 0.
  static std::int32_t find_first_gradient(std::span<const PassEvent> events, std::int32_t block) {
    const auto block_events = find_block_events(events, PassEvent::Kind::begin_block_backward, block);
    const auto event = std::ranges::find(block_events, PassEvent::Kind::store_gradient, &PassEvent::kind);
    return event == block_events.end() ? 0 : event->parameter;
  }

  static std::vector<PassEvent> remove_temporaries(std::span<const PassEvent> events, const AllocationRange& range) {
    std::vector<bool> is_temporary(range.count);
    for (const PassEvent& event : events) {
      if (event.kind == PassEvent::Kind::deallocate && range.contains(event.index))
        is_temporary[event.index - range.first] = true;
    }
    std::vector<PassEvent> result;
    std::ranges::remove_copy_if(events, std::back_inserter(result), [&](const PassEvent& event) {
      return has_allocation(event) && range.contains(event.index) && is_temporary[event.index - range.first];
    });
    return result;
  }

  [[nodiscard]] std::optional<std::int32_t> find_adjacent_copy(std::int32_t block) const {
    if (block == run_.recorded_block - 1) return 0;
    return block == next_block_ ? std::optional{run_.skipped_count} : std::nullopt;
  }

  /// Returns the new index of an allocation that no copy makes.
  [[nodiscard]] std::int32_t shift_index(std::int32_t index) const {
    return index + run_.skipped_count * ((index >= forward_.get_end() ? forward_.count : 0) +
                                         (index >= backward_.get_end() ? backward_.count : 0));
  }

  /// Returns the allocation that `copy` uses where the recorded block uses `index`.
  [[nodiscard]] std::int32_t map_index(std::int32_t index, std::int32_t copy) const {
    if (forward_.is_adjacent(index)) return index + copy * forward_.count;
    if (!backward_.is_adjacent(index)) return shift_index(index);
    return index + run_.skipped_count * forward_.count + (run_.skipped_count - copy) * backward_.count;
  }

  /// Calls `visit` with each new index for which `index` stands outside the recorded block. An allocation of that block
  /// stands for that of `adjacent_copy`, or else for those of all copies, as in the key-value cache.
  template <class Visitor>
  void visit_copies(std::int32_t index, std::optional<std::int32_t> adjacent_copy, const Visitor& visit) const {
    if (!forward_.contains(index) && !backward_.contains(index)) return visit(shift_index(index));
    for (std::int32_t copy = adjacent_copy.value_or(0); copy <= adjacent_copy.value_or(run_.skipped_count); ++copy)
      visit(map_index(index, copy));
  }

  void append_copies(std::span<const PassEvent> events, bool is_peak_only, std::vector<PassEvent>& result) const {
    const bool is_forward = events.front().kind == PassEvent::Kind::begin_block_forward;
    const std::vector<PassEvent> inner_events = is_peak_only
                                                    ? remove_temporaries(events, is_forward ? forward_ : backward_)
                                                    : std::vector(events.begin(), events.end());
    for (std::int32_t step = 0; step <= run_.skipped_count; ++step) {
      const std::int32_t copy = is_forward ? step : run_.skipped_count - step;
      const bool is_inner = step > 0 && step < run_.skipped_count;
      for (const PassEvent& event : is_inner ? std::span{inner_events} : events) {
        PassEvent& new_event = result.emplace_back(event);
        new_event.index = has_allocation(event) ? map_index(event.index, copy) : event.index + copy;
        if (event.kind == PassEvent::Kind::store_gradient) new_event.parameter += copy * parameter_stride_;
      }
    }
  }

  BlockRun run_;
  std::int32_t next_block_;
  AllocationRange forward_, backward_;
  std::int32_t parameter_stride_;
};

}  // namespace

std::vector<BlockRun> list_block_runs(const Graph& graph) {
  constexpr std::int32_t simulated_count = 5;  // The recorded block, and two blocks at each end of the run.
  std::vector<BlockRun> runs;
  for (std::size_t begin = 0, end = 1; begin < graph.blocks.size(); begin = end++) {
    while (end < graph.blocks.size() && repeats_previous_block(graph, end)) ++end;
    if (const auto count = static_cast<std::int32_t>(end - begin); count > simulated_count)
      runs.push_back({static_cast<std::int32_t>(begin) + 2, count - simulated_count});
  }
  return runs;
}

void insert_skipped_blocks(RecordedPass& pass, const BlockRun& run) {
  const RunExpander expander{pass.events, run};
  pass.allocations = expander.expand_allocations(pass.allocations);
  pass.outputs = expander.expand_outputs(pass.outputs);
  pass.peak_events = expander.expand_events(pass.get_peak_events(), /*is_peak_only=*/true);
  pass.events = expander.expand_events(pass.events, /*is_peak_only=*/false);
}

}  // namespace gpucheck
