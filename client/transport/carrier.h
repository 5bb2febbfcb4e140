#ifndef WARPLINE_CLIENT_TRANSPORT_CARRIER_H_
#define WARPLINE_CLIENT_TRANSPORT_CARRIER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "client/transport/stream_pool.h"

namespace warpline::client {

// One Run stream that several calls use at once. Each call has a seat, which looks to it like a
// stream of its own. The requests that gather during one write leave as a bundle in the next.
// Thread-safe.
//
// A seat gives ABORTED for trouble that another call may have caused. The call should then repeat
// its request on a stream of its own.
class Carrier : public std::enable_shared_from_this<Carrier> {
 public:
  Carrier(StreamPool::Lease lease, Liveness& liveness);

  // A seat for one request at a time. Null once the carrier has closed.
  std::unique_ptr<RunStream> Board();
  int riders() const { return riders_; }
  bool closed() const { return closed_; }

  // Writes and reads until the last rider has left or the stream fails, and closes.
  void Drive();

 private:
  class Seat;
  struct Inbox;

  absl::Status Enqueue(uint64_t tag, std::shared_ptr<Inbox> inbox, absl::Cord request);
  // `unanswered` says that the rider's request is still under way.
  void Leave(uint64_t tag, bool unanswered);
  absl::Cord NextBundle();
  // Returns whether to go on.
  bool Deliver(absl::Cord reply);
  void Fail(const absl::Status& error);

  StreamPool::Lease lease_;
  Liveness& liveness_;
  CallContext driving_{{}};
  std::atomic<int> riders_ = 0;  // These two change under the lock.
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  uint64_t last_tag_ = 0;
  std::deque<absl::Cord> outbox_;
  bool driver_will_look_ = true;  // Whether it will ask for a bundle without being woken.
  // The requests that await a last reply, by tag.
  std::map<uint64_t, std::shared_ptr<Inbox>> unanswered_;
  absl::Status failure_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_CARRIER_H_
