#ifndef WARPLINE_SERVER_RPC_TRANSPORT_RECEIVE_GATE_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_RECEIVE_GATE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "server/base/claim.h"
#include "server/base/mutex.h"

namespace warpline::server {

// gRPC buffers a whole message before anyone can learn its size, so the way to bound that memory
// is to let only a few calls read at once. The others wait in order, held back by flow control.
// Thread-safe.
//
// Slow senders can keep their slots for long, so three rules protect everyone else:
// - A connection gets at most a quarter of the slots.
// - The last half of the slots go only to connections that have none.
// - Each connection has one place beside the slots, for a call that seems to be small.
class ReceiveGate {
 public:
  // A place in the queue, and later the right to read.
  struct Ticket {
    uint64_t number = 0;
    Claim<ReceiveGate> place;
  };

  explicit ReceiveGate(int64_t slots);

  // `granted` runs with no lock held, perhaps before this returns or just after the ticket went.
  Ticket Enter(const std::string& connection, std::function<void()> granted);

  // Lets a call that is still waiting use its connection's place for small calls.
  void NoteSmall(const Ticket& ticket);

 private:
  struct Waiter {
    std::string connection;
    std::function<void()> granted;
    bool small = false;
  };
  struct Reading {
    int64_t slots = 0;
    uint64_t small_call = 0;  // Its ticket's number, if there is one.
  };

  bool TryToGrant(uint64_t number, const Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Leave(uint64_t number, const std::string& connection);
  void Grant();

  const int64_t slots_;
  Mutex mutex_;
  int64_t free_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Waiter> waiting_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Reading> reading_ ABSL_GUARDED_BY(mutex_);  // By connection.
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_RECEIVE_GATE_H_
