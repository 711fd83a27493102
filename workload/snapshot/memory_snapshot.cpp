// A snapshot has the allocator's final state in "segments", and each device's latest events in "device_traces"; see
// THCPModule_memorySnapshot in PyTorch's torch/csrc/cuda/Module.cpp. The events start when recording was enabled, or
// where the ring buffer wrapped, so the initial state is found by undoing them from the final state.
#include "workload/snapshot/memory_snapshot.hpp"

#include <fmt/format.h>
#include <ranges>

#include <algorithm>
#include <cstring>
#include <map>

#include "base/pickle.hpp"

namespace gpucheck {
namespace {

std::int64_t get_size_member(const PickleValue& entry, std::string_view key) {
  constexpr std::int64_t max_size_bytes = 1024 * GiB;
  const std::int64_t bytes = entry.get_member(key).get_integer();
  if (bytes < 0 || bytes > max_size_bytes) throw InvalidPickleError{fmt::format("'{}' is {} bytes", key, bytes)};
  return bytes;
}

/// Throws if a sum of sizes is beyond any GPU, long before it can overflow.
void require_plausible_total(std::int64_t total_bytes) {
  constexpr std::int64_t max_total_bytes = 8192 * GiB;
  if (total_bytes < 0 || total_bytes > max_total_bytes)
    throw InvalidPickleError{fmt::format("the sizes on one device add up to {} bytes", total_bytes)};
}

/// Builds the history of one device backwards in time.
class HistoryBuilder {
 public:
  void add_segment(const PickleValue& segment) {
    const PickleValue* is_expandable = segment.find_member("is_expandable");
    if (is_expandable != nullptr && is_expandable->get_boolean()) history_.has_expandable_segments = true;
    change_reserved_bytes(get_size_member(segment, "total_size"));
    auto address = static_cast<std::uint64_t>(segment.get_member("address").get_integer());
    for (const PickleValue& block : segment.get_member("blocks").get_items()) {
      if (block.get_member("state").get_string() != "inactive") {
        const bool has_requested_size = block.find_member("requested_size") != nullptr;
        add_live_block(address, get_size_member(block, has_requested_size ? "requested_size" : "size"), segment);
      }
      address += get_size_member(block, "size");
    }
  }

  /// Call it after all segments have been added.
  void undo_entries(std::span<const PickleValue> entries) {
    // A block is reusable at free_completed, which follows free_requested when other streams have finished with it.
    // The skip_actions argument of _record_memory_history can omit either.
    const bool has_completions = std::ranges::any_of(
        entries, [](const PickleValue& entry) { return entry.get_member("action").get_string() == "free_completed"; });
    for (std::size_t index = entries.size(); index-- > 0;) {
      const PickleValue& entry = entries[index];
      const std::string_view action = entry.get_member("action").get_string();
      if (action == "alloc") {
        undo_allocation(entry);
      } else if (action == "free_completed") {
        undo_deallocation(entry);
      } else if (action == "free_requested") {
        if (!has_completions && !live_blocks_.contains(get_address(entry))) undo_deallocation(entry);
      } else if (action == "segment_alloc" || action == "segment_map") {
        change_reserved_bytes(-std::min(reserved_bytes_, get_size_member(entry, "size")));
      } else if (action == "segment_free" || action == "segment_unmap") {
        change_reserved_bytes(get_size_member(entry, "size"));
      } else if (action == "oom") {
        // An exception frees the step's tensors. A library that retries with a smaller workspace allocates instead.
        if (!is_next_event_allocation_) history_.has_out_of_memory_event = true;
        if (!has_later_allocation_ && !history_.exhausted_capacity_bytes)
          history_.exhausted_capacity_bytes = reserved_bytes_ + get_size_member(entry, "device_free");
      }
    }
  }

  AllocatorHistory build_history() && {
    history_.initial_count = live_blocks_.size();
    history_.initial_reserved_bytes = reserved_bytes_;
    for (const auto& block : std::views::reverse(live_blocks_)) reversed_events_.push_back({block.second, false});
    std::vector<std::int32_t> final_indices(allocations_.size());
    Trace& trace = history_.trace;
    for (const auto& event : std::views::reverse(reversed_events_)) {
      if (!event.is_deallocation) {
        final_indices[event.allocation] = static_cast<std::int32_t>(trace.allocations.size());
        trace.allocations.push_back(allocations_[event.allocation]);
      }
      trace.events.push_back({final_indices[event.allocation], event.is_deallocation});
    }
    return std::move(history_);
  }

 private:
  static std::uint64_t get_address(const PickleValue& entry) { return entry.get_member("addr").get_integer(); }

  void change_reserved_bytes(std::int64_t delta_bytes) {
    require_plausible_total(reserved_bytes_ += delta_bytes);
    history_.peak_reserved_bytes = std::max(history_.peak_reserved_bytes, reserved_bytes_);
  }

  /// `owner` is the segment or the trace entry that has the block's stream.
  void add_live_block(std::uint64_t address, std::int64_t bytes, const PickleValue& owner) {
    constexpr std::size_t max_stream_count = 1024;
    const auto stream = streams_.try_emplace(owner.get_member("stream").get_integer(), streams_.size()).first;
    if (streams_.size() > max_stream_count)
      throw InvalidPickleError{fmt::format("one device has more than {} streams", max_stream_count)};
    if (!live_blocks_.emplace(address, allocations_.size()).second)
      throw InvalidPickleError{fmt::format("the block at {:#x} is freed without having been allocated again", address)};
    allocations_.push_back({{bytes, 0}, MemoryCategory::activations, stream->second});
    require_plausible_total(live_bytes_ += bytes);
  }

  void undo_deallocation(const PickleValue& entry) {
    add_live_block(get_address(entry), get_size_member(entry, "size"), entry);
    reversed_events_.push_back({live_blocks_.at(get_address(entry)), true});
    is_next_event_allocation_ = false;
  }

  void undo_allocation(const PickleValue& entry) {
    const auto block = live_blocks_.find(get_address(entry));
    if (block == live_blocks_.end()) {
      throw InvalidPickleError{
          fmt::format("the allocation at {:#x} is neither freed nor in a segment", get_address(entry))};
    }
    Index& bytes = allocations_[block->second].bytes.fixed;
    live_bytes_ -= std::exchange(bytes, get_size_member(entry, "size"));
    reversed_events_.push_back({block->second, false});
    live_blocks_.erase(block);
    has_later_allocation_ = is_next_event_allocation_ = true;
  }

  AllocatorHistory history_;
  std::vector<Allocation> allocations_;
  std::vector<Trace::Event> reversed_events_;
  std::map<std::uint64_t, std::int32_t> live_blocks_;  // The index in `allocations_`, by address.
  std::map<std::int64_t, std::int32_t> streams_;       // A small number for each stream handle.
  std::int64_t reserved_bytes_ = 0, live_bytes_ = 0;
  bool has_later_allocation_ = false, is_next_event_allocation_ = false;
};

std::vector<AllocatorHistory> extract_histories(const PickleValue& root) {
  constexpr std::int64_t max_device_count = 1024;
  std::map<std::int64_t, HistoryBuilder> builders;
  const auto get_builder = [&](std::int64_t device) -> HistoryBuilder& {
    if (device < 0 || device >= max_device_count) throw InvalidPickleError{fmt::format("a device index is {}", device)};
    return builders[device];
  };
  // torch.cuda.memory_snapshot() returns only the list of segments.
  const bool is_segment_list = root.get_type() == PickleValue::Type::list;
  for (const PickleValue& segment : (is_segment_list ? root : root.get_member("segments")).get_items())
    get_builder(segment.get_member("device").get_integer()).add_segment(segment);
  if (const PickleValue* traces = is_segment_list ? nullptr : root.find_member("device_traces")) {
    std::int64_t device = 0;
    for (const PickleValue& entries : traces->get_items()) get_builder(device++).undo_entries(entries.get_items());
  }
  std::vector<AllocatorHistory> histories;
  for (auto& [device, builder] : builders) {
    AllocatorHistory history = std::move(builder).build_history();
    if (!history.trace.allocations.empty()) histories.push_back(std::move(history));
  }
  return histories;
}

std::string read_snapshot_file(const fs::path& path) {
  std::error_code size_error;
  const bool is_too_large = fs::file_size(path, size_error) > std::uintmax_t{max_snapshot_bytes} && !size_error;
  std::optional<std::string> data = is_too_large ? std::nullopt : read_file(path, max_snapshot_bytes);
  if (data) return std::move(*data);
  if (!is_too_large && errno != EFBIG)
    throw UsageError{fmt::format("cannot read {}: {}", path.string(), std::strerror(errno))};
  throw UsageError{fmt::format("{} is larger than {}; record it with stacks=\"python\" or fewer steps", path.string(),
                               format_size(max_snapshot_bytes))};
}

}  // namespace

std::vector<AllocatorHistory> read_memory_snapshot(const fs::path& path) {
  try {
    const PickleDocument document{read_snapshot_file(path), {.skipped_keys = {"frames"}}};
    return extract_histories(document.get_root());
  } catch (const InvalidPickleError& error) {
    throw UsageError{fmt::format("{} is not a usable PyTorch memory snapshot: {}", path.string(), error.what())};
  }
}

}  // namespace gpucheck
