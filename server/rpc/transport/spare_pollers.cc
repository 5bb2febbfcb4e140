#include "server/rpc/transport/spare_pollers.h"

#include <chrono>

namespace warpline::server {
namespace {

constexpr int64_t kLongStreak = 8;
constexpr std::chrono::milliseconds kPause(20);

}  // namespace

void SparePollers::NoteMessage(const void* call, bool alone) {
  if (last_call_.exchange(call) == call && alone) {
    ++streak_;
  } else if (streak_.exchange(0) >= kLongStreak) {
    const Lock lock(mutex_);
    needed_.notify_all();
  }
}

void SparePollers::RestWhileUnneeded() {
  if (streak_ < kLongStreak) return;
  Lock lock(mutex_);
  for (int64_t seen = streak_; seen >= kLongStreak; seen = streak_) {
    const bool waited = needed_.wait_for(lock, kPause) == std::cv_status::timeout;
    if (waited && streak_.compare_exchange_strong(seen, 0)) needed_.notify_all();
  }
}

}  // namespace warpline::server
