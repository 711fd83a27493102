// Simulates PyTorch's CUDA caching allocator with `expandable_segments:True`.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "workload/memory/trace.hpp"

namespace gpucheck {

/// Follows c10/cuda/CUDACachingAllocator.cpp. Each pool is one range of virtual addresses, into which pages are mapped
/// on demand. When the device is full, every free page is unmapped, so only partly used pages are wasted.
class ExpandableAllocator {
  enum class State { unmapped, free, allocated };
  struct AddressRange {
    std::int64_t size;
    State state;
  };
  using Ranges = std::map<std::int64_t, AddressRange>;  // By address. They cover a pool without gaps.
  class Pool;

 public:
  struct BlockHandle {
    Pool* pool = nullptr;
    Ranges::iterator range;
  };

  explicit ExpandableAllocator(std::int64_t capacity_bytes) : unreserved_bytes_{capacity_bytes} {}

  [[nodiscard]] std::int64_t get_unreserved_bytes() const { return unreserved_bytes_; }
  /// Returns nullopt if out of memory.
  [[nodiscard]] std::optional<BlockHandle> allocate_block(std::int64_t size, std::int32_t stream);
  static void free_block(const BlockHandle& handle);

 private:
  class Pool {
   public:
    explicit Pool(std::int64_t page_bytes);

    /// Returns the best-fitting free range of at least `size` bytes.
    [[nodiscard]] std::optional<Ranges::iterator> find_free_range(std::int64_t size) const;
    /// Returns the lowest address from which `size` bytes are free or unmapped.
    [[nodiscard]] std::int64_t find_expandable_range(std::int64_t size) const;
    [[nodiscard]] std::int64_t count_bytes_to_map(std::int64_t address, std::int64_t size) const;
    /// Returns the free range at `address`, which is a result of `find_expandable_range`.
    Ranges::iterator map_pages(std::int64_t address, std::int64_t size);
    /// Allocates the first `size` bytes of the free `range`.
    void allocate_range(Ranges::iterator range, std::int64_t size);
    void free_range(Ranges::iterator range);
    /// Returns the number of bytes that were unmapped.
    std::int64_t unmap_free_pages();

   private:
    [[nodiscard]] std::int64_t round_up_to_page(std::int64_t address) const {
      return (address + page_bytes_ - 1) / page_bytes_ * page_bytes_;
    }
    [[nodiscard]] Ranges::iterator find_range(std::int64_t address) { return std::prev(ranges_.upper_bound(address)); }
    void insert_range(Ranges::iterator next, std::int64_t begin, std::int64_t end, State state);
    Ranges::iterator erase_range(Ranges::iterator range);
    /// Maps or unmaps a part of the pool that has no allocated range.
    void set_state(std::int64_t begin, std::int64_t end, State state);

    std::int64_t page_bytes_;
    Ranges ranges_;
    std::map<std::pair<std::int64_t, std::int64_t>, Ranges::iterator> free_ranges_;  // By size and address.
    std::set<std::int64_t> unmapped_addresses_;
  };

  std::int64_t unreserved_bytes_;
  std::map<std::pair<std::int32_t, bool>, Pool> pools_;  // By stream, and by whether the requests are small.
};

}  // namespace gpucheck
