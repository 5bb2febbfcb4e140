#ifndef WARPLINE_SERVER_RPC_SESSION_SILENCE_H_
#define WARPLINE_SERVER_RPC_SESSION_SILENCE_H_

#include <algorithm>

#include "server/base/clock.h"

namespace warpline::server {

// Applies --stall-timeout to a message that the server is waiting for. Time does not count while
// the caller has an excuse, as when the server is not reading or the message is on a slow link.
class SilenceTimer {
 public:
  explicit SilenceTimer(Seconds timeout) : timeout_(timeout) {}

  void Tick(Clock::time_point now, bool excused) {
    now_ = now;
    if (excused) last_excuse_ = now;
  }

  // As of the last tick, for a wait that began at `since`.
  bool Expired(Clock::time_point since = {}) const {
    return now_ - std::max(since, last_excuse_) > timeout_;
  }

 private:
  const Seconds timeout_;
  Clock::time_point now_ = Clock::now();
  Clock::time_point last_excuse_ = now_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_SESSION_SILENCE_H_
