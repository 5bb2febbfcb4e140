#ifndef WARPLINE_CLIENT_TRANSPORT_BUNDLER_H_
#define WARPLINE_CLIENT_TRANSPORT_BUNDLER_H_

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/runtime/workers.h"
#include "client/transport/carrier.h"
#include "client/transport/stream_pool.h"

namespace warpline::client {

// Finds streams for small calls. While there are few, each gets its own, which spares it a hand-off
// between threads. Once there are many, they share carriers. Thread-safe.
class Bundler {
 public:
  // Counts a small call for as long as it lives.
  class SmallCall {
   public:
    explicit SmallCall(Bundler& bundler) : bundler_(bundler) { ++bundler_.small_calls_; }
    SmallCall(const SmallCall&) = delete;
    ~SmallCall() { --bundler_.small_calls_; }

   private:
    Bundler& bundler_;
  };

  Bundler(StreamPool& streams, Liveness& liveness, int connections);

  // Whether there are so many small calls that they share carriers.
  bool crowded() const;

  // A stream to any replica, or a seat on one.
  absl::StatusOr<StreamPool::Lease> Take(CallContext& call);

  // Never blocks, and so gives nothing when it is time to start another carrier.
  std::optional<Carrier::Ticket> BoardAtOnce();

 private:
  // The open carrier with the fewest riders, if any. An old one serves only until its successor has
  // started, so that calls do not each open a stream meanwhile.
  std::shared_ptr<Carrier> Emptiest();
  int MostRiders() const;
  bool HasRoom(const Carrier* carrier) const;
  absl::StatusOr<StreamPool::Lease> StartCarrier(CallContext& call);

  StreamPool& streams_;
  Liveness& liveness_;
  const int connections_;
  std::atomic<int> small_calls_ = 0;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Carrier>> open_;
  std::atomic<bool> starting_ = false;  // One carrier starts at a time.
  Workers drivers_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_BUNDLER_H_
