#ifndef WARPLINE_SERVER_RPC_TRANSPORT_ACCEPTOR_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_ACCEPTOR_H_

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "server/rpc/transport/address.h"

namespace warpline::server {

// The listening socket. gRPC 1.51's own has no limit on connections, and stops accepting for good
// the first time that the process runs out of file descriptors.
class Acceptor {
 public:
  // Errors start with `flag`.
  static absl::StatusOr<std::unique_ptr<Acceptor>> Listen(const std::string& flag,
                                                          const Address& address);

  // Stops listening.
  ~Acceptor();

  // With the port that was really bound.
  const std::string& address() const { return address_; }

  // The listening socket itself.
  int descriptor() const { return listener_; }

  // `take` gets each new socket on the acceptor's thread, and owns it. While `most` of those are
  // open, new ones are closed instead.
  void Start(int64_t most, std::function<void(int socket)> take);

 private:
  explicit Acceptor(int listener) : listener_(listener) {}

  bool HasRoom(int64_t most);

  const int listener_;
  std::string address_;
  std::map<int, ino_t> handed_over_;  // A descriptor with another inode has been closed since.
  std::thread thread_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_ACCEPTOR_H_
