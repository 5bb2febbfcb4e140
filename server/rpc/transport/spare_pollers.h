#ifndef WARPLINE_SERVER_RPC_TRANSPORT_SPARE_POLLERS_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_SPARE_POLLERS_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>

#include "server/base/mutex.h"

namespace warpline::server {

// Rests all pollers but one while the only traffic is one stream's requests, one at a time. gRPC
// passes the socket to another poller at every event, so that with many of them each step of a
// request pays for a wake-up and a cold cache. Thread-safe.
class SparePollers {
 public:
  // For every message. `alone` says that `call` has no other request under way.
  void NoteMessage(const void* call, bool alone);

  // A spare poller calls this between completions. It returns as soon as other traffic shows, and
  // after a pause in this traffic, since a large message shows only once it has arrived.
  void RestWhileUnneeded();

 private:
  std::atomic<const void*> last_call_ = nullptr;
  std::atomic<int64_t> streak_ = 0;  // Lone requests in a row from `last_call_`.
  Mutex mutex_;
  std::condition_variable needed_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_SPARE_POLLERS_H_
