#ifndef WARPLINE_SERVER_STORE_ARENA_H_
#define WARPLINE_SERVER_STORE_ARENA_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "server/base/mutex.h"

namespace warpline::server {

// Hands out ranges of a fixed span of offsets. Whatever fits in the free bytes is granted: when
// those are scattered, Compact moves other ranges to join them. A *spare* range counts as free, and
// Compact takes it from its owner when the room is needed. Thread-safe. Outlives its ranges.
class Arena {
 public:
  // Ranges are whole granules, which aligns them and bounds how many there can be.
  static constexpr int64_t kGranule = int64_t{64} << 10;

  // Long-lived ranges come from one end and brief ones from the other, so that the brief ones leave
  // no holes among the rest.
  enum class End { kLow, kHigh };

  // Free again once destroyed.
  class Range {
   public:
    ~Range() { arena_.Free(*this); }

    // False until the next Compact, if no gap was large enough.
    bool placed() const { return offset_ >= 0; }
    // Whether Compact has taken this spare range. It is then never placed again.
    bool lost() const { return offset_ == kLost; }
    // Only Compact changes it.
    int64_t offset() const { return offset_; }
    int64_t bytes() const { return bytes_; }

   private:
    friend class Arena;
    static constexpr int64_t kUnplaced = -1;
    static constexpr int64_t kLost = -2;

    Range(Arena& arena, int64_t bytes, bool spare) : arena_(arena), bytes_(bytes), spare_(spare) {}

    Arena& arena_;
    const int64_t bytes_;
    const bool spare_;
    std::atomic<int64_t> offset_ = kUnplaced;
  };

  // Always downwards. The two ranges may overlap.
  struct Move {
    int64_t from;
    int64_t to;
    int64_t bytes;
  };

  explicit Arena(int64_t bytes);

  // What a range of `bytes` takes up.
  static int64_t Footprint(int64_t bytes);

  // Null when too few bytes are free.
  std::unique_ptr<Range> Allocate(int64_t bytes, End end);

  // Null unless it fits beside every other range, spare ones included.
  std::unique_ptr<Range> AllocateSpare(int64_t bytes);

  // Places every range that is not placed yet, at the cost of the oldest spare ones if need be. The
  // caller makes the returned moves, in order, before anything else touches the memory.
  std::vector<Move> Compact();

  // By ranges that are not spare, and by those that are.
  int64_t used() const;
  int64_t spare() const;

 private:
  std::unique_ptr<Range> Add(int64_t size, End end, bool spare)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(Range& range) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<int64_t> FindGap(int64_t bytes, End end) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Place(Range& range, int64_t offset) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Free(Range& range);

  const int64_t capacity_;
  mutable Mutex mutex_;
  std::map<int64_t, Range*> placed_ ABSL_GUARDED_BY(mutex_);  // By offset.
  std::vector<Range*> unplaced_ ABSL_GUARDED_BY(mutex_);
  std::vector<Range*> spares_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t spare_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_ARENA_H_
