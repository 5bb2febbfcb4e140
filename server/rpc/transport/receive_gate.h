#ifndef WARPLINE_SERVER_RPC_TRANSPORT_RECEIVE_GATE_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_RECEIVE_GATE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/base/mutex.h"

namespace warpline::server {

// gRPC buffers a whole message before anyone can learn its size, so the way to bound that memory
// is to let only a few calls read at once. The others wait in order, held back by flow control. A
// connection gets at most a quarter of the slots. Thread-safe.
class ReceiveGate {
 public:
  // Leaves the queue, or frees its slot, when it goes.
  using Ticket = std::shared_ptr<const void>;

  explicit ReceiveGate(int64_t slots);

  // `granted` runs with no lock held, perhaps before this returns or just after the ticket went.
  Ticket Enter(const std::string& connection, std::function<void()> granted);

 private:
  struct Waiter {
    std::string connection;
    std::function<void()> granted;
  };

  void Leave(uint64_t number, const std::string& connection);
  void Grant();

  const int64_t share_;
  Mutex mutex_;
  int64_t free_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Waiter> waiting_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> held_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_RECEIVE_GATE_H_
