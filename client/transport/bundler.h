#ifndef WARPLINE_CLIENT_TRANSPORT_BUNDLER_H_
#define WARPLINE_CLIENT_TRANSPORT_BUNDLER_H_

#include <memory>
#include <mutex>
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

  // A stream to any replica, or a seat on one.
  absl::StatusOr<StreamPool::Lease> Take(CallContext& call);

 private:
  struct Open {
    std::weak_ptr<Carrier> carrier;
    absl::Time until;  // When it stops taking riders.
  };

  // The open carrier with the fewest riders, if any. It needs the lock, and puts what it looked at
  // in `held`, so that no stream is closed under that.
  std::shared_ptr<Carrier> Emptiest(std::vector<std::shared_ptr<Carrier>>& held);
  absl::StatusOr<StreamPool::Lease> StartCarrier(CallContext& call);

  StreamPool& streams_;
  Liveness& liveness_;
  const int connections_;
  std::atomic<int> small_calls_ = 0;
  std::mutex mutex_;
  std::vector<Open> open_;
  bool starting_ = false;
  Workers drivers_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_BUNDLER_H_
