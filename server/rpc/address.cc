#include "server/rpc/address.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <memory>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace warpline::server {
namespace {

bool InUse(absl::string_view path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  const bool answered =
      connect(probe, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 ||
      errno == EAGAIN;
  close(probe);
  return answered;
}

}  // namespace

std::string Address::Text(int bound_port) const {
  return port < 0 ? host : absl::StrCat(host, ":", bound_port);
}

absl::StatusOr<Address> ResolveAddress(const std::string& flag, const std::string& text) {
  if (absl::string_view path = text; absl::ConsumePrefix(&path, "unix:")) {
    absl::ConsumePrefix(&path, "//");
    if (InUse(path))
      return absl::UnavailableError(absl::StrCat(flag, ": ", text, " is already in use"));
    return Address{.host = absl::StrCat("unix:", path), .local = true};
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

absl::Status CannotListen(const std::string& flag, const Address& address) {
  return absl::UnavailableError(
      absl::StrCat(flag, ": cannot listen on ", address.Text(), "; is it already in use?"));
}

}  // namespace warpline::server
