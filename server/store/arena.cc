#include "server/store/arena.h"

#include <algorithm>
#include <utility>

#include "server/backend/backend.h"

namespace warpline::server {

Arena::Arena(int64_t bytes) : capacity_(bytes / kGranule * kGranule) {}

int64_t Arena::Footprint(int64_t bytes) { return AlignUp(std::max<int64_t>(bytes, 1), kGranule); }

std::unique_ptr<Arena::Range> Arena::Allocate(int64_t bytes, End end) {
  const int64_t size = Footprint(bytes);
  const Lock lock(mutex_);
  return used_ + size > capacity_ ? nullptr : Add(size, end, /*spare=*/false);
}

std::unique_ptr<Arena::Range> Arena::AllocateSpare(int64_t bytes) {
  const int64_t size = Footprint(bytes);
  const Lock lock(mutex_);
  return used_ + spare_ + size > capacity_ ? nullptr : Add(size, End::kLow, /*spare=*/true);
}

std::vector<Arena::Move> Arena::Compact() {
  const Lock lock(mutex_);
  while (used_ + spare_ > capacity_) {
    Range& oldest = *spares_.front();
    Remove(oldest);
    oldest.offset_ = Range::kLost;
  }
  int64_t needed = 0;
  for (const Range* range : unplaced_) needed += range->bytes_;
  // Slides ranges down, lowest first, until the gap behind them is large enough.
  std::vector<Move> moves;
  int64_t gap = 0;
  for (auto next = placed_.begin(); next != placed_.end() && next->first - gap < needed;) {
    Range& range = *next->second;
    next = placed_.erase(next);
    if (range.offset_ != gap) moves.push_back({range.offset_, gap, range.bytes_});
    Place(range, gap);
    gap += range.bytes_;
  }
  for (Range* range : std::exchange(unplaced_, {})) {
    Place(*range, gap);
    gap += range->bytes_;
  }
  return moves;
}

int64_t Arena::used() const {
  const Lock lock(mutex_);
  return used_;
}

int64_t Arena::spare() const {
  const Lock lock(mutex_);
  return spare_;
}

std::unique_ptr<Arena::Range> Arena::Add(int64_t size, End end, bool spare) {
  std::unique_ptr<Range> range(new Range(*this, size, spare));
  (spare ? spare_ : used_) += size;
  if (spare) spares_.push_back(range.get());
  if (const std::optional<int64_t> offset = FindGap(size, end)) {
    Place(*range, *offset);
  } else {
    unplaced_.push_back(range.get());
  }
  return range;
}

void Arena::Remove(Range& range) {
  (range.spare_ ? spare_ : used_) -= range.bytes_;
  if (range.spare_) std::erase(spares_, &range);
  if (range.placed()) {
    placed_.erase(range.offset_);
  } else {
    std::erase(unplaced_, &range);
  }
}

std::optional<int64_t> Arena::FindGap(int64_t bytes, End end) const {
  if (end == End::kLow) {
    int64_t start = 0;
    for (auto it = placed_.begin(); it != placed_.end() && it->first - start < bytes; ++it) {
      start = it->first + it->second->bytes_;
    }
    return start + bytes <= capacity_ ? std::optional(start) : std::nullopt;
  }
  int64_t limit = capacity_;
  for (auto it = placed_.rbegin();
       it != placed_.rend() && limit - (it->first + it->second->bytes_) < bytes; ++it) {
    limit = it->first;
  }
  return limit >= bytes ? std::optional(limit - bytes) : std::nullopt;
}

void Arena::Place(Range& range, int64_t offset) {
  range.offset_ = offset;
  placed_[offset] = &range;
}

void Arena::Free(Range& range) {
  const Lock lock(mutex_);
  if (!range.lost()) Remove(range);
}

}  // namespace warpline::server
