#ifndef WARPLINE_CLIENT_TRANSPORT_CARRIER_H_
#define WARPLINE_CLIENT_TRANSPORT_CARRIER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "client/transport/stream_pool.h"

namespace warpline::client {

// One Run stream that several calls, its riders, use at once. The requests that gather during one
// write leave as a bundle in the next. Thread-safe.
//
// A rider gets ABORTED for trouble that another may have caused. It should then repeat its request
// on a stream of its own.
class Carrier : public std::enable_shared_from_this<Carrier> {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // Runs on the driving thread, with no lock held.
    virtual void OnReply(absl::StatusOr<absl::Cord> reply, bool last) = 0;
  };

  // A rider's place. It must Leave exactly once.
  struct Ticket {
    std::shared_ptr<Carrier> carrier;
    uint64_t tag = 0;
  };

  // A request as a bundle holds it. This is a copy, so that a rider who leaves early need not wait
  // for the write to give its memory back.
  static absl::StatusOr<absl::Cord> AsMember(const absl::Cord& request);

  // The carrier that this thread is driving, if any.
  static Carrier* DrivenHere();

  Carrier(StreamPool::Lease lease, absl::Time old_at) : lease_(std::move(lease)), old_at_(old_at) {}

  const std::string& replica() const { return lease_.replica(); }
  const std::string& peer() const { return lease_.stream().peer(); }
  const StreamPool* pool() const { return lease_.pool(); }
  int riders() const { return riders_; }
  bool closed() const { return closed_; }
  bool old(absl::Time now) const { return now >= old_at_; }

  // Nothing once it has closed.
  std::optional<Ticket> Board();
  // A rider has one request under way at a time.
  absl::Status Enqueue(uint64_t tag, std::shared_ptr<Listener> listener, absl::Cord member);
  // Cancels the rider's request if that is under way.
  void Leave(uint64_t tag);

  // Writes and reads until the last rider has left or the stream fails, and closes.
  void Drive();

 private:
  std::optional<absl::Cord> NextBundle();
  // Returns whether it was for a request.
  bool Deliver(absl::Cord reply);
  void Fail(const absl::Status& error);

  StreamPool::Lease lease_;
  const absl::Time old_at_;
  CallContext driving_{{}};
  std::atomic<int> riders_ = 0;  // These two change under the lock.
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  uint64_t last_tag_ = 0;
  std::deque<absl::Cord> outbox_;
  bool driver_will_look_ = true;  // Whether it will ask for a bundle without being woken.
  // The requests that await a last reply, by tag.
  std::map<uint64_t, std::shared_ptr<Listener>> unanswered_;
  absl::Status failure_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_CARRIER_H_
