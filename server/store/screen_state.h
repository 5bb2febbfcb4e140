#ifndef WARPLINE_SERVER_STORE_SCREEN_STATE_H_
#define WARPLINE_SERVER_STORE_SCREEN_STATE_H_

#include <memory>

#include "server/base/clock.h"
#include "server/base/mutex.h"
#include "server/store/arena.h"

namespace warpline::server {

// Where the screen of one head stands. It lives and dies with the weights, and only Screens uses
// it.
struct ScreenState {
  Mutex mutex;
  // A spare range, from the start of a build. The screen is at the same offset on every device.
  std::shared_ptr<const Arena::Range> range ABSL_GUARDED_BY(mutex);
  bool building ABSL_GUARDED_BY(mutex) = false;
  Clock::duration build_time ABSL_GUARDED_BY(mutex){};
  Clock::time_point no_build_before ABSL_GUARDED_BY(mutex);
  // How many more launches pass the screen by, after one that fell back.
  int resting ABSL_GUARDED_BY(mutex) = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_SCREEN_STATE_H_
