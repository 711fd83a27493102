// Follows c10/cuda/CUDACachingAllocator.cpp. Each stream has a pool for small and one for large requests. A request
// gets the smallest free block that is large enough, or else a new segment from the driver. Adjacent free blocks of a
// segment merge. Only an entirely free segment can be released, which happens when a driver allocation fails.
#include "workload/memory/caching_allocator.hpp"

#include <map>
#include <set>
#include <utility>

#include "base/units.hpp"
#include "workload/memory/expandable_allocator.hpp"

namespace gpucheck {
namespace {

class CachingAllocator {
 public:
  using BlockId = std::int32_t;

  explicit CachingAllocator(std::int64_t capacity_bytes) : unreserved_bytes_{capacity_bytes} {}

  [[nodiscard]] std::int64_t get_unreserved_bytes() const { return unreserved_bytes_; }

  /// Returns nullopt if out of memory.
  std::optional<BlockId> allocate_block(std::int64_t size, std::int32_t stream) {
    const bool is_small = size <= max_small_request_bytes;
    Pool& pool = pools_[{stream, is_small}];
    BlockId id = no_block;
    if (const auto best_fit = pool.lower_bound({size, 0, 0}); best_fit != pool.end()) {
      id = best_fit->id;
      remove_from_pool(id);
    } else if (id = allocate_segment(size, is_small, pool); id == no_block) {
      return std::nullopt;
    }
    const std::int64_t remainder_bytes = blocks_[id].size - size;
    if (is_small ? remainder_bytes > 0 : remainder_bytes > max_small_request_bytes) {
      const BlockId tail = add_block({blocks_[id].address + size, remainder_bytes, id, blocks_[id].next, &pool});
      if (blocks_[id].next != no_block) blocks_[blocks_[id].next].previous = tail;
      blocks_[id].next = tail;
      blocks_[id].size = size;
      add_to_pool(tail);
    }
    return id;
  }

  void free_block(BlockId id) {
    if (const BlockId next = blocks_[id].next; next != no_block && blocks_[next].pool_entry) {
      remove_from_pool(next);
      merge_next_block(id);
    }
    if (const BlockId previous = blocks_[id].previous; previous != no_block && blocks_[previous].pool_entry) {
      remove_from_pool(previous);
      merge_next_block(id = previous);
    }
    add_to_pool(id);
  }

 private:
  static constexpr BlockId no_block = -1;
  static constexpr std::int64_t max_small_request_bytes = MiB;
  static constexpr std::int64_t min_dedicated_request_bytes = 10 * MiB;
  static constexpr std::int64_t segment_alignment_bytes = 2 * MiB;
  static constexpr std::int64_t medium_segment_bytes = 20 * MiB;

  struct Entry {
    std::int64_t size, address;
    BlockId id;

    bool operator<(const Entry& other) const {
      return size != other.size ? size < other.size : address < other.address;
    }
  };
  using Pool = std::set<Entry>;
  struct SegmentBlock {
    std::int64_t address, size;
    BlockId previous, next;
    Pool* pool;
    std::optional<Pool::iterator> pool_entry = {};  // Set while the block is free.
  };

  void add_to_pool(BlockId id) {
    SegmentBlock& block = blocks_[id];
    block.pool_entry = block.pool->insert({block.size, block.address, id}).first;
  }

  void remove_from_pool(BlockId id) {
    SegmentBlock& block = blocks_[id];
    block.pool->erase(*std::exchange(block.pool_entry, std::nullopt));
  }

  BlockId add_block(const SegmentBlock& block) {
    if (unused_ids_.empty()) {
      blocks_.push_back(block);
      return static_cast<BlockId>(blocks_.size()) - 1;
    }
    const BlockId id = unused_ids_.back();
    unused_ids_.pop_back();
    blocks_[id] = block;
    return id;
  }

  void merge_next_block(BlockId id) {
    const SegmentBlock& next = blocks_[unused_ids_.emplace_back(blocks_[id].next)];
    blocks_[id].size += next.size;
    blocks_[id].next = next.next;
    if (next.next != no_block) blocks_[next.next].previous = id;
  }

  BlockId allocate_segment(std::int64_t request_bytes, bool is_small, Pool& pool) {
    const std::int64_t granularity =
        is_small || request_bytes >= min_dedicated_request_bytes ? segment_alignment_bytes : medium_segment_bytes;
    const std::int64_t size = (request_bytes + granularity - 1) / granularity * granularity;
    if (size > unreserved_bytes_) release_free_segments();
    if (size > unreserved_bytes_) return no_block;
    unreserved_bytes_ -= size;
    next_address_ -= size;
    return add_block({next_address_, size, no_block, no_block, &pool});
  }

  void release_free_segments() {
    for (auto& [key, pool] : pools_) {
      std::erase_if(pool, [this](const Entry& free_entry) {
        const bool is_entire_segment =
            blocks_[free_entry.id].previous == no_block && blocks_[free_entry.id].next == no_block;
        if (is_entire_segment) unreserved_bytes_ += free_entry.size;
        return is_entire_segment;
      });
    }
  }

  std::int64_t unreserved_bytes_;
  // cudaMalloc usually returns descending addresses, which decide between free blocks of equal size.
  std::int64_t next_address_ = std::int64_t{1} << 62;
  std::vector<SegmentBlock> blocks_;
  std::vector<BlockId> unused_ids_;                      // Of the blocks that were merged into their predecessors.
  std::map<std::pair<std::int32_t, bool>, Pool> pools_;  // By stream, and by whether the requests are small.
};

template <class Allocator>
std::optional<std::int64_t> replay_with_allocator(const Trace& trace, Index batch, std::int64_t capacity_bytes) {
  Allocator allocator{capacity_bytes};
  std::vector<decltype(allocator.allocate_block(0, 0))> blocks(trace.allocations.size());
  std::int64_t min_unreserved_bytes = capacity_bytes;
  for (const auto [id, is_deallocation] : trace.events) {
    auto& block = blocks[id];
    if (is_deallocation) {
      if (block) allocator.free_block(*block);
    } else if (const std::int64_t size = trace.allocations[id].get_bytes(batch); size > 0) {
      block = allocator.allocate_block(size, trace.allocations[id].stream);
      if (!block) return std::nullopt;
      min_unreserved_bytes = std::min(min_unreserved_bytes, allocator.get_unreserved_bytes());
    }
  }
  return capacity_bytes - min_unreserved_bytes;
}

}  // namespace

std::optional<std::int64_t> replay_allocations(const Trace& trace, Index batch, std::int64_t capacity_bytes,
                                               const AllocatorConfig& config) {
  return config.has_expandable_segments ? replay_with_allocator<ExpandableAllocator>(trace, batch, capacity_bytes)
                                        : replay_with_allocator<CachingAllocator>(trace, batch, capacity_bytes);
}

}  // namespace gpucheck
