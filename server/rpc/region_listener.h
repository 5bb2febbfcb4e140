#ifndef WARPLINE_SERVER_RPC_REGION_LISTENER_H_
#define WARPLINE_SERVER_RPC_REGION_LISTENER_H_

#include <atomic>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/region_socket.h"
#include "server/rpc/services.h"

namespace warpline::server {

// The socket on which callers add and remove regions. One thread serves them all, a packet from
// each in turn, so that a caller who registers in a loop costs the server no more than that thread.
class RegionListener {
 public:
  // `path` is that of the gRPC socket, which this process must already be listening on.
  static absl::StatusOr<std::unique_ptr<RegionListener>> Start(const std::string& path,
                                                               Services& services);
  ~RegionListener();

 private:
  struct Connection {
    Descriptor socket;
    std::string key;  // Empty before its first request.
  };

  RegionListener(Descriptor listener, Services& services);

  void Serve();
  void Accept();
  // Returns whether to keep the connection.
  bool Answer(Connection& connection);
  absl::Status Apply(Connection& connection, const Packet& packet);

  const Descriptor listener_;
  Services& services_;
  std::vector<Connection> connections_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_REGION_LISTENER_H_
