// The sockets under a gRPC channel. gRPC reads and writes them; the client needs them for two
// things that gRPC does not offer. One is to tell a slow link from a dead one. The other is to end
// a write that the peer is not reading, which gRPC cannot cancel, and which refers to the caller's
// memory.
#ifndef WARPLINE_CLIENT_TRANSPORT_SOCKETS_H_
#define WARPLINE_CLIENT_TRANSPORT_SOCKETS_H_

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"

namespace grpc {
class ChannelArguments;
}

namespace warpline::client {

// The kernel's byte counts for some sockets.
struct Traffic {
  // Whether the peer has sent something, or taken part of a backlog, since `before`.
  bool MovedSince(const Traffic& before) const;

  bool tcp = false;  // Only TCP has the next two.
  uint64_t received = 0;
  uint64_t acknowledged = 0;
  int64_t backlog = 0;  // Written, and not yet taken by the peer.
};

// A `peer` is an address as gRPC reports it, such as "ipv4:10.0.0.1:50051". One that matches no
// socket stands for all of them. Thread-safe.
class Sockets {
 public:
  // Collects the sockets of the channel that is made from `arguments`.
  static std::shared_ptr<Sockets> Of(grpc::ChannelArguments& arguments);

  // How many are connected or connecting, which is at most one for each address of the target.
  int Count();

  Traffic Measure(const std::string& peer);

  // Breaks the connection and discards its backlog. Every stream on it fails.
  void Cut(const std::string& peer);

  // Cuts the sockets that have no room for another write.
  void CutFull();

  void Add(int fd);

 private:
  // gRPC closes its descriptors without notice, so the inode tells whether a number was reused.
  struct Socket {
    int fd;
    ino_t inode;
  };

  // Passes `visit` a descriptor for each socket to `peer` that is still open.
  void ForEach(const std::string& peer, absl::FunctionRef<void(int fd)> visit);

  std::mutex mutex_;
  std::vector<Socket> sockets_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_SOCKETS_H_
