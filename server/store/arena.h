#ifndef WARPLINE_SERVER_STORE_ARENA_H_
#define WARPLINE_SERVER_STORE_ARENA_H_

#include <cstdint>
#include <map>
#include <optional>

#include "server/base/mutex.h"

namespace warpline::server {

// Hands out ranges of a fixed span of offsets. Thread-safe.
class Arena {
 public:
  // Ranges are whole granules, which aligns them and bounds how many there can be.
  static constexpr int64_t kGranule = int64_t{64} << 10;

  // Long-lived ranges come from one end and brief ones from the other, so that the brief ones leave
  // no holes among the rest.
  enum class End { kLow, kHigh };

  explicit Arena(int64_t bytes);

  // What a range of `bytes` takes up.
  static int64_t Footprint(int64_t bytes);

  std::optional<int64_t> Allocate(int64_t bytes, End end);
  void Free(int64_t offset, int64_t bytes);

  int64_t used() const;

 private:
  mutable Mutex mutex_;
  std::map<int64_t, int64_t> gaps_ ABSL_GUARDED_BY(mutex_);  // Start to end; never adjacent.
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_ARENA_H_
