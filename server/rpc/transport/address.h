#ifndef WARPLINE_SERVER_RPC_TRANSPORT_ADDRESS_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_ADDRESS_H_

#include <sys/socket.h>

#include <string>

#include "absl/status/statusor.h"

namespace warpline::server {

// Where to listen, resolved once, so that what was checked is what gets bound.
struct Address {
  std::string host;  // Numeric, IPv6 in brackets; or "unix:PATH".
  int port = -1;     // -1 for a Unix socket.
  bool local = false;
  sockaddr_storage socket = {};

  // With another port, for when port 0 was asked for.
  std::string Text(int bound_port) const;
  std::string Text() const { return Text(port); }
};

// `text` is HOST:PORT or unix:PATH. Errors start with `flag`.
absl::StatusOr<Address> ResolveAddress(const std::string& flag, const std::string& text);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_ADDRESS_H_
