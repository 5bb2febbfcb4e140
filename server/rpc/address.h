#ifndef WARPLINE_SERVER_RPC_ADDRESS_H_
#define WARPLINE_SERVER_RPC_ADDRESS_H_

#include <sys/socket.h>

#include <string>

#include "absl/status/statusor.h"

namespace warpline::server {

// Where to listen, resolved once, so that what was checked is what gets bound.
struct Address {
  std::string host;  // Numeric, IPv6 in brackets; or "unix:PATH".
  int port = -1;     // -1 for a Unix socket.
  bool local = false;
  sockaddr_storage socket = {};  // Unset for a Unix socket.

  // With another port, for when port 0 was asked for.
  std::string Text(int bound_port) const;
  std::string Text() const { return Text(port); }
};

// `text` is HOST:PORT or unix:PATH. A Unix socket that somebody listens on is an error, since gRPC
// would replace it without a word. Errors start with `flag`.
absl::StatusOr<Address> ResolveAddress(const std::string& flag, const std::string& text);

absl::Status CannotListen(const std::string& flag, const Address& address);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_ADDRESS_H_
