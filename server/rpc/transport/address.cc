#include "server/rpc/transport/address.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <memory>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace warpline::server {

std::string Address::Text(int bound_port) const {
  return port < 0 ? host : absl::StrCat(host, ":", bound_port);
}

absl::StatusOr<Address> ResolveAddress(const std::string& flag, const std::string& text) {
  if (absl::string_view path = text; absl::ConsumePrefix(&path, "unix:")) {
    absl::ConsumePrefix(&path, "//");
    Address address{.host = absl::StrCat("unix:", path), .local = true};
    auto& socket = reinterpret_cast<sockaddr_un&>(address.socket);
    if (path.empty() || path.size() >= sizeof(socket.sun_path)) {
      return absl::InvalidArgumentError(absl::StrCat(flag, ": a socket's path must have 1 to ",
                                                     sizeof(socket.sun_path) - 1, " bytes"));
    }
    socket.sun_family = AF_UNIX;
    path.copy(socket.sun_path, path.size());
    return address;
  }
  Address address;
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return absl::InvalidArgumentError(
        absl::StrCat(flag, ": ", text, " is not HOST:PORT, such as 127.0.0.1:50051"));
  }
  const std::string host(absl::StripSuffix(absl::StripPrefix(text.substr(0, colon), "["), "]"));
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(host.c_str(), absl::StrCat(address.port).c_str(), nullptr, &found);
      error != 0) {
    return absl::InvalidArgumentError(absl::StrCat(flag, ": ", host, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  // IPv4 where there is a choice: "localhost" must also take callers who dial 127.0.0.1.
  const addrinfo* chosen = found;
  while (chosen->ai_family != AF_INET && chosen->ai_next != nullptr) chosen = chosen->ai_next;
  std::memcpy(&address.socket, chosen->ai_addr, chosen->ai_addrlen);
  char numeric[NI_MAXHOST] = "";
  getnameinfo(chosen->ai_addr, chosen->ai_addrlen, numeric, sizeof(numeric), nullptr, 0,
              NI_NUMERICHOST);
  address.host = chosen->ai_family == AF_INET ? numeric : absl::StrCat("[", numeric, "]");
  address.local = address.host.starts_with("127.") || address.host == "[::1]";
  return address;
}

}  // namespace warpline::server
