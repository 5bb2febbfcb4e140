// The sockets under a gRPC channel. gRPC reads and writes them; the client needs them for two
// things that gRPC does not offer. One is to tell a slow link from a dead one. The other is to end
// a write that the peer is not reading, which gRPC cannot cancel, and which refers to the caller's
// memory.
#ifndef WARPLINE_CLIENT_TRANSPORT_SOCKETS_H_
#define WARPLINE_CLIENT_TRANSPORT_SOCKETS_H_

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "client/transport/socket_finder.h"

namespace warpline::client {

// The kernel's byte counts for some sockets.
struct Traffic {
  // Whether the peer has sent something, or taken part of a backlog, since `before`.
  bool MovedSince(const Traffic& before) const;

  bool tcp = false;  // Only TCP has the next two.
  uint64_t received = 0;
  uint64_t acknowledged = 0;
  int64_t backlog = 0;   // Written, and not yet taken by the peer.
  uint64_t sockets = 0;  // Tells one set of sockets from another.
};

// A `peer` is an address as gRPC reports it, such as "ipv4:10.0.0.1:50051". One that matches no
// socket stands for all of them. Thread-safe.
//
// A channel's Unix socket cannot be told from the process's others to the same server. So they are
// measured together, and only those that the server has stopped reading are cut.
class Sockets {
 public:
  explicit Sockets(const std::string& target) : finder_(target) {}

  // The channel must be made with this as its GRPC_ARG_KEEPALIVE_TIMEOUT_MS.
  int keepalive_timeout_ms() const { return finder_.keepalive_timeout_ms(); }

  // How many are connected or connecting, which is at most one for each address of the target.
  int Count();

  Traffic Measure(const std::string& peer);

  // Breaks the connection and discards its backlog. Every stream on it fails.
  void Cut(const std::string& peer);

  // Cuts the sockets that have no room for another write.
  void CutFull();

 private:
  // The sockets to `peer`, from a search that is at most `max_age` old.
  std::vector<Socket> To(const std::string& peer, absl::Duration max_age = absl::ZeroDuration());

  std::mutex mutex_;
  SocketFinder finder_;
  std::vector<Socket> found_;
  absl::Time searched_ = absl::InfinitePast();
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_SOCKETS_H_
