#ifndef WARPLINE_SERVER_RPC_LIMITS_H_
#define WARPLINE_SERVER_RPC_LIMITS_H_

#include <algorithm>
#include <cstdint>

#include "server/base/clock.h"

namespace warpline::server {

// Each member is the flag of the same name. docs/operations.md explains them.
struct Limits {
  int64_t max_message_bytes = int64_t{256} << 20;
  int64_t max_admitted_bytes = int64_t{2} << 30;
  int64_t max_weights_bytes = 0;  // 0 is "auto", until the server has seen its devices.
  int64_t max_shared_bytes = int64_t{4} << 30;
  int64_t max_connections = 1024;
  int64_t max_streams = 2048;
  int64_t max_receiving = 16;
  Seconds stall_timeout{30};
  Seconds idle_timeout{600};

  // A call stops reading while its requests and unsent replies add up to this. It is within a
  // connection's share, so that a lone stream is slowed down and not refused.
  int64_t stream_window_bytes() const {
    return std::min(int64_t{64} << 20, max_admitted_bytes / 4);
  }
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_LIMITS_H_
