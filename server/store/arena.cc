#include "server/store/arena.h"

#include <algorithm>

#include "server/backend/backend.h"

namespace warpline::server {

Arena::Arena(int64_t bytes) : gaps_{{0, bytes / kGranule * kGranule}} {}

int64_t Arena::Footprint(int64_t bytes) { return AlignUp(std::max<int64_t>(bytes, 1), kGranule); }

std::optional<int64_t> Arena::Allocate(int64_t bytes, End end) {
  const int64_t size = Footprint(bytes);
  const Lock lock(mutex_);
  auto chosen = gaps_.end();
  for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
    if (gap->second - gap->first < size) continue;
    chosen = gap;
    if (end == End::kLow) break;
  }
  if (chosen == gaps_.end()) return std::nullopt;
  const auto [start, limit] = *chosen;
  gaps_.erase(chosen);
  const int64_t offset = end == End::kLow ? start : limit - size;
  if (start < offset) gaps_[start] = offset;
  if (offset + size < limit) gaps_[offset + size] = limit;
  used_ += size;
  return offset;
}

void Arena::Free(int64_t offset, int64_t bytes) {
  const Lock lock(mutex_);
  used_ -= Footprint(bytes);
  int64_t limit = offset + Footprint(bytes);
  if (const auto after = gaps_.extract(limit)) limit = after.mapped();
  const auto next = gaps_.lower_bound(offset);
  if (next != gaps_.begin() && std::prev(next)->second == offset) offset = std::prev(next)->first;
  gaps_[offset] = limit;
}

int64_t Arena::used() const {
  const Lock lock(mutex_);
  return used_;
}

}  // namespace warpline::server
