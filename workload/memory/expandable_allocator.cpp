#include "workload/memory/expandable_allocator.hpp"

#include <utility>

#include "base/units.hpp"

namespace gpucheck {

ExpandableAllocator::Pool::Pool(std::int64_t page_bytes) : page_bytes_{page_bytes} {
  constexpr std::int64_t address_space_bytes = std::int64_t{1} << 60;
  insert_range(ranges_.end(), 0, address_space_bytes, State::unmapped);
}

auto ExpandableAllocator::Pool::find_free_range(std::int64_t size) const -> std::optional<Ranges::iterator> {
  // For the best fit, a range also counts the unmapped range into which it could grow.
  const auto get_expandable_size = [](Ranges::iterator range) {
    const AddressRange& next = std::next(range)->second;
    return range->second.size + (next.state == State::unmapped ? next.size : 0);
  };
  auto best_fit = free_ranges_.lower_bound({size, 0});
  if (best_fit == free_ranges_.end()) return std::nullopt;
  while (std::next(best_fit) != free_ranges_.end() &&
         get_expandable_size(std::next(best_fit)->second) < get_expandable_size(best_fit->second))
    ++best_fit;
  return best_fit->second;
}

std::int64_t ExpandableAllocator::Pool::find_expandable_range(std::int64_t size) const {
  // The loop ends at the last unmapped range, which is larger than any request.
  for (auto unmapped_address = unmapped_addresses_.begin();; ++unmapped_address) {
    auto range = ranges_.find(*unmapped_address);
    if (range != ranges_.begin() && std::prev(range)->second.state == State::free) --range;
    const std::int64_t address = range->first;
    for (; range->second.state != State::allocated; ++range) {
      if (range->first + range->second.size >= address + size) return address;
    }
  }
}

std::int64_t ExpandableAllocator::Pool::count_bytes_to_map(std::int64_t address, std::int64_t size) const {
  const std::int64_t end = round_up_to_page(address + size);
  std::int64_t bytes = 0;
  for (auto range = ranges_.find(address); range != ranges_.end() && range->first < end; ++range) {
    if (range->second.state == State::unmapped) bytes += std::min(range->second.size, end - range->first);
  }
  return bytes;
}

auto ExpandableAllocator::Pool::map_pages(std::int64_t address, std::int64_t size) -> Ranges::iterator {
  const std::int64_t end = address + size;
  set_state(address, find_range(end - 1)->second.state == State::unmapped ? round_up_to_page(end) : end, State::free);
  return ranges_.find(address);
}

void ExpandableAllocator::Pool::allocate_range(Ranges::iterator range, std::int64_t size) {
  const auto [address, old_range] = *range;
  free_ranges_.erase({old_range.size, address});
  range->second = {size, State::allocated};
  if (old_range.size > size) insert_range(std::next(range), address + size, address + old_range.size, State::free);
}

void ExpandableAllocator::Pool::free_range(Ranges::iterator range) {
  if (const auto next = std::next(range); next->second.state == State::free) {
    range->second.size += next->second.size;
    erase_range(next);
  }
  if (range != ranges_.begin() && std::prev(range)->second.state == State::free) {
    const auto previous = std::prev(range);
    free_ranges_.erase({previous->second.size, previous->first});
    previous->second.size += range->second.size;
    ranges_.erase(std::exchange(range, previous));
  }
  range->second.state = State::free;
  free_ranges_.emplace(std::pair{range->second.size, range->first}, range);
}

std::int64_t ExpandableAllocator::Pool::unmap_free_pages() {
  std::int64_t unmapped_bytes = 0;
  for (const auto& entry : std::vector(free_ranges_.begin(), free_ranges_.end())) {
    const auto [size, address] = entry.first;
    const std::int64_t begin = round_up_to_page(address);
    const std::int64_t end = (address + size) / page_bytes_ * page_bytes_;
    if (begin >= end) continue;
    set_state(begin, end, State::unmapped);
    unmapped_bytes += end - begin;
  }
  return unmapped_bytes;
}

void ExpandableAllocator::Pool::insert_range(Ranges::iterator next, std::int64_t begin, std::int64_t end, State state) {
  const auto range = ranges_.emplace_hint(next, begin, AddressRange{end - begin, state});
  if (state == State::free) free_ranges_.emplace(std::pair{end - begin, begin}, range);
  if (state == State::unmapped) unmapped_addresses_.insert(begin);
}

auto ExpandableAllocator::Pool::erase_range(Ranges::iterator range) -> Ranges::iterator {
  if (range->second.state == State::free) free_ranges_.erase({range->second.size, range->first});
  if (range->second.state == State::unmapped) unmapped_addresses_.erase(range->first);
  return ranges_.erase(range);
}

void ExpandableAllocator::Pool::set_state(std::int64_t begin, std::int64_t end, State state) {
  // Adjacent ranges in the same state merge.
  if (const auto next = find_range(end); next->second.state == state) end = next->first + next->second.size;
  if (begin > 0 && find_range(begin - 1)->second.state == state) begin = find_range(begin - 1)->first;
  auto range = find_range(begin);
  while (range != ranges_.end() && range->first < end) {
    const auto [old_begin, old_range] = *range;
    const std::int64_t old_end = old_begin + old_range.size;
    range = erase_range(range);
    if (old_begin < begin) insert_range(range, old_begin, begin, old_range.state);
    if (old_end > end) insert_range(range, end, old_end, old_range.state);
  }
  insert_range(range, begin, end, state);
}

auto ExpandableAllocator::allocate_block(std::int64_t size, std::int32_t stream) -> std::optional<BlockHandle> {
  constexpr std::int64_t small_page_bytes = 2 * MiB;
  constexpr std::int64_t large_page_bytes = 20 * MiB;
  const bool is_small = size <= MiB;
  Pool& pool = pools_.try_emplace({stream, is_small}, is_small ? small_page_bytes : large_page_bytes).first->second;
  std::optional<Ranges::iterator> range = pool.find_free_range(size);
  if (!range) {
    if (pool.count_bytes_to_map(pool.find_expandable_range(size), size) > unreserved_bytes_) {
      for (auto& entry : pools_) unreserved_bytes_ += entry.second.unmap_free_pages();
    }
    const std::int64_t address = pool.find_expandable_range(size);
    const std::int64_t mapped_bytes = pool.count_bytes_to_map(address, size);
    if (mapped_bytes > unreserved_bytes_) return std::nullopt;
    unreserved_bytes_ -= mapped_bytes;
    range = pool.map_pages(address, size);
  }
  pool.allocate_range(*range, size);
  return BlockHandle{&pool, *range};
}

void ExpandableAllocator::free_block(const BlockHandle& handle) { handle.pool->free_range(handle.range); }

}  // namespace gpucheck
