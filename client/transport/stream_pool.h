#ifndef WARPLINE_CLIENT_TRANSPORT_STREAM_POOL_H_
#define WARPLINE_CLIENT_TRANSPORT_STREAM_POOL_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/runtime/call_context.h"
#include "client/transport/transport.h"

namespace warpline::client {

// Keeps Run streams open between requests, and lends each to one borrower at a time. It spreads
// work over connections and replicas by lending the least busy. Thread-safe.
class StreamPool {
 public:
  // The use of one stream. Destroying it returns the stream, or closes it unless it is idle.
  class Lease {
   public:
    // For a seat on a stream that another lease has.
    explicit Lease(std::unique_ptr<RunStream> seat) : seat_(std::move(seat)) {}
    Lease(Lease&&) = default;
    ~Lease();

    RunStream& stream() const { return is_seat() ? *seat_ : *stream_; }
    const std::string& replica() const { return stream().replica(); }

    bool is_seat() const { return seat_ != nullptr; }
    WholeStream& whole() const { return *stream_; }   // Not for a seat.
    const StreamPool* pool() const { return pool_; }  // Null for a seat.

    // Whether nothing is under way on the stream.
    bool idle() const { return idle_; }
    void set_idle(bool idle) { idle_ = idle; }

   private:
    friend class StreamPool;
    Lease(StreamPool& pool, size_t connection, uint64_t generation,
          std::unique_ptr<WholeStream> stream);

    StreamPool* pool_ = nullptr;
    size_t connection_ = 0;
    uint64_t generation_ = 0;
    std::unique_ptr<WholeStream> stream_;
    std::unique_ptr<RunStream> seat_;
    bool idle_ = true;
  };

  StreamPool(Transport& transport, int connections, absl::Duration max_stream_age);

  // A stream to any replica.
  absl::StatusOr<Lease> Take(CallContext& call);

  // A stream to one replica. UNAVAILABLE if new streams do not reach it.
  absl::StatusOr<Lease> Take(CallContext& call, const std::string& replica);

  // A stream to a replica that is `wanted`, or nothing if the target has no such replica that
  // answers. `wanted` may run under the pool's lock.
  using Wanted = absl::FunctionRef<bool(const std::string& replica)>;
  absl::StatusOr<std::optional<Lease>> Search(CallContext& call, Wanted wanted);

  // The replicas that idle streams lead to. Some may have gone since.
  std::set<std::string> IdleReplicas();

  // Closes the idle streams to a replica that has failed, so that retries do not meet them.
  void Forget(const std::string& replica);

 private:
  using Streams = std::vector<std::unique_ptr<WholeStream>>;

  // A channel and its streams. The streams are all replaced together, as one generation.
  struct Connection {
    Channel channel;
    Streams idle;
    int leases = 0;
    uint64_t generation = 0;
    absl::Duration lifetime = absl::Milliseconds(10);
    absl::Time expiry = absl::InfinitePast();
    // gRPC gives each new stream to the next replica in turn, and does not list the replicas. So a
    // generation opens a stream for every lease, until a full turn has shown no new replica.
    std::set<std::string> replicas_seen;
    int64_t probes_left = 0;
  };

  struct Load {
    int leases = 0;
    uint64_t last_turn = 0;
    auto operator<=>(const Load&) const = default;
  };

  // An idle stream to a `wanted` replica, or else a new one to wherever it lands. With `explore`,
  // it may prefer a new stream in order to find replicas. `used` receives a new stream's channel.
  absl::StatusOr<Lease> TakeOrOpen(CallContext& call, Wanted wanted, bool explore, Channel& used);
  void Return(Lease& lease);

  // These need the lock. Streams are closed after it is released, by way of `closing`.
  void Renew(Connection& connection, Streams& closing);
  void Reconnect(Streams& closing, std::vector<Channel>& retired);
  std::unique_ptr<WholeStream> TakeIdle(Connection& connection, Wanted wanted);
  Lease Lend(size_t connection, uint64_t generation, std::unique_ptr<WholeStream> stream);

  Transport& transport_;
  const absl::Duration max_stream_age_;
  std::mutex mutex_;
  std::vector<Connection> connections_;
  std::map<std::string, Load> replicas_;
  uint64_t turn_ = 0;
  uint64_t doubts_ = 0;  // Those of the transport that have been acted on.
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_STREAM_POOL_H_
