#include "workload/snapshot/predicted_search.hpp"

#include <algorithm>
#include <utility>

#include "base/usage_error.hpp"
#include "workload/memory/memory_plan.hpp"

namespace gpucheck {

PredictedSearch::PredictedSearch(const BatchRange& range, std::optional<std::int64_t> limit_bytes,
                                 bool can_test_next_size)
    : range_{range}, limit_bytes_{limit_bytes}, can_test_next_size_{can_test_next_size} {
  const Index first_batch = std::max<Index>(2, range.get_first_size());  // PyTorch omits copies at a batch size of 1.
  if (choose_second_batch(first_batch) > first_batch) next_batch_ = first_batch;
}

Index PredictedSearch::choose_second_batch(Index first_batch) const {
  return range_.round_down_batch(first_batch + std::max({Index{2}, range_.step, first_batch / 4}));
}

AllocatorCapacity PredictedSearch::get_usable_capacity() const {
  constexpr std::int64_t headroom_divisor = 200;
  return {capacity_.bytes, capacity_.releases_cache, capacity_.bytes / headroom_divisor};
}

void PredictedSearch::abandon_search(std::string reason) {
  abandon_reason_ = std::move(reason);
  next_batch_.reset();
  boundary_.reset();
}

void PredictedSearch::finish_search(PredictedBoundary boundary) {
  boundary_ = boundary;
  next_batch_.reset();
}

void PredictedSearch::record_success(std::vector<AllocatorHistory> histories, MemorySample peak) {
  const Index batch = next_batch_.value();
  std::int64_t reserved_bytes = 0;
  for (const AllocatorHistory& history : histories)
    reserved_bytes = std::max(reserved_bytes, history.peak_reserved_bytes);
  if (peak.used_bytes == 0) return abandon_search("NVML did not report the command's memory");
  // Sampling can miss a short peak, before PyTorch releases its cache.
  overhead_bytes_ = std::max(overhead_bytes_, peak.used_bytes - reserved_bytes);
  capacity_ = {peak.capacity_bytes - overhead_bytes_, peak.capacity_bytes != limit_bytes_};

  if (histories_.size() > 1) histories_.erase(std::next(histories_.begin()), histories_.end());
  histories_[batch] = std::move(histories);
  try {
    if (state_ == State::first_recording) {
      state_ = State::second_recording;
      next_batch_ = choose_second_batch(batch);
    } else if (state_ == State::second_recording) {
      max_verified_batch_ = batch;
      predict_limit();
    } else {
      confirm_limit(batch);
    }
  } catch (const UsageError& error) {
    abandon_search(error.what());
  }
}

void PredictedSearch::predict_limit() {
  const PredictionCaveats& caveats = prediction_.emplace(histories_).get_caveats();
  if (caveats.has_variable_lengths) return abandon_search("the sample lengths differ between the batch sizes");
  if (caveats.is_unaligned) return abandon_search("the allocation histories do not align");
  const Index limit = prediction_->find_max_batch(range_, range_.max_size, get_usable_capacity());
  if (limit > max_batch_size - range_.step) return abandon_search("no allocation grows with the batch size");
  first_prediction_ = limit;
  if (limit < max_verified_batch_) return abandon_search("a batch above the predicted limit succeeded");
  state_ = State::at_limit;
  next_batch_ = limit;
  if (limit == max_verified_batch_) confirm_limit(limit);
}

void PredictedSearch::confirm_limit(Index batch) {
  constexpr double min_recorded_fraction = 0.8;
  constexpr Index tolerance_divisor = 25;
  std::int64_t recorded_bytes = 0;
  for (const AllocatorHistory& history : histories_.at(batch))
    recorded_bytes = std::max(recorded_bytes, MemoryPlan{history.trace}.compute_peak(batch).total_bytes);
  const auto expected_bytes = static_cast<double>(prediction_->compute_peak_bytes(batch));
  if (static_cast<double>(recorded_bytes) < min_recorded_fraction * expected_bytes)
    return abandon_search("the program allocated less than predicted");

  // The new history has the kernels and workspaces of a large batch, so it replaces the extrapolated events.
  prediction_.emplace(histories_, batch);
  const Index previous_batch = std::exchange(max_verified_batch_, batch);
  if (state_ == State::below_limit) return finish_search({batch, batch});

  const Index limit = prediction_->find_max_batch(range_, range_.max_size, get_usable_capacity());
  if (state_ == State::above_limit) {
    const bool is_explained = limit <= batch && prediction_->can_fit_batch(batch, capacity_);
    return is_explained ? finish_search({batch, previous_batch})
                        : abandon_search("a batch above the predicted limit succeeded");
  }
  if (limit > batch + std::max(range_.step, batch / tolerance_divisor)) {
    if (std::exchange(has_raised_limit_, true)) return abandon_search("the predicted limit keeps increasing");
    next_batch_ = limit;
    return;
  }
  const Index safe_batch = prediction_->find_safe_batch(range_, batch, capacity_);
  if (safe_batch == 0) return abandon_search("a batch above the predicted limit succeeded");
  finish_search({batch, safe_batch});
  if (can_test_next_size_ && safe_batch == batch && batch < range_.get_last_size()) {
    state_ = State::above_limit;
    next_batch_ = batch + range_.step;
  }
}

void PredictedSearch::retreat_from_limit(Index batch) {
  const Index safe_batch = prediction_->find_safe_batch(range_, batch, get_usable_capacity());
  const Index smaller_batch = std::min(safe_batch, batch - range_.step);
  if (smaller_batch <= max_verified_batch_) return abandon_search("the predicted limit did not fit");
  state_ = State::below_limit;
  next_batch_ = smaller_batch;
}

void PredictedSearch::record_failure() {
  if (state_ == State::at_limit) return retreat_from_limit(next_batch_.value());
  if (state_ == State::above_limit) return finish_search(boundary_.value());
  abandon_search(state_ == State::below_limit ? "the predicted limit did not fit" : "");
}

}  // namespace gpucheck
