#include "client/transport/target.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <future>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace warpline::client {
namespace {

bool IsUnix(absl::string_view target) {
  return absl::StartsWith(target, "unix:") || absl::StartsWith(target, "unix-abstract:");
}

struct Address {
  absl::string_view host;
  absl::string_view port;  // May be empty.
};

Address Split(absl::string_view address) {
  const size_t colon = address.rfind(':');
  if (absl::ConsumePrefix(&address, "[")) {
    const std::pair<absl::string_view, absl::string_view> parts = absl::StrSplit(address, ']');
    return {parts.first, absl::StripPrefix(parts.second, ":")};
  }
  // An IPv6 address has a port only after brackets.
  if (colon == absl::string_view::npos || colon != address.find(':')) return {address};
  return {address.substr(0, colon), address.substr(colon + 1)};
}

struct Addresses {
  Address name_server;  // From dns://SERVER/HOST.
  std::vector<Address> replicas;
};

Addresses Parse(absl::string_view target) {
  Addresses addresses;
  for (const char* scheme : {"dns:", "ipv4:", "ipv6:"}) absl::ConsumePrefix(&target, scheme);
  if (absl::ConsumePrefix(&target, "//")) {
    const absl::string_view authority = target.substr(0, target.find('/'));
    addresses.name_server = Split(authority);
    target.remove_prefix(authority.size());
  }
  for (const absl::string_view address :
       absl::StrSplit(target, absl::ByAnyChar(",/"), absl::SkipEmpty())) {
    addresses.replicas.push_back(Split(address));
  }
  return addresses;
}

absl::Status CheckPort(absl::string_view port) {
  // A service name such as "https" is for gRPC to judge.
  if (std::ranges::all_of(port, absl::ascii_isalpha)) return absl::OkStatus();
  if (int number = 0; absl::SimpleAtoi(port, &number) && number >= 1 && number <= 65535) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the target's port: got ", port, ", expected 1 to 65535"));
}

// Connecting to the unspecified address, 0.0.0.0 or ::, also reaches this machine.
bool IsLoopback(const Address& address) {
  const std::string host = absl::AsciiStrToLower(absl::StripSuffix(address.host, "."));
  if (host == "localhost" || absl::EndsWith(host, ".localhost")) return true;
  if (in_addr v4 = {}; inet_aton(host.c_str(), &v4) != 0) {
    return v4.s_addr == 0 || ntohl(v4.s_addr) >> 24 == 127;
  }
  in6_addr v6 = {};
  return inet_pton(AF_INET6, host.c_str(), &v6) == 1 &&
         (IN6_IS_ADDR_LOOPBACK(&v6) || IN6_IS_ADDR_UNSPECIFIED(&v6) ||
          (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == 127));
}

int LookUpAndCount(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return 0;
  std::map<int, std::set<std::string>> by_family;
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    by_family[one->ai_family].emplace(reinterpret_cast<const char*>(one->ai_addr), one->ai_addrlen);
  }
  freeaddrinfo(found);
  return static_cast<int>(std::max(by_family[AF_INET].size(), by_family[AF_INET6].size()));
}

}  // namespace

absl::Status CheckTarget(absl::string_view target) {
  if (target.empty()) return absl::InvalidArgumentError("target: expected HOST:PORT");
  if (IsUnix(target)) return absl::OkStatus();
  const Addresses addresses = Parse(target);
  absl::Status status = CheckPort(addresses.name_server.port);
  for (const Address& replica : addresses.replicas) status.Update(CheckPort(replica.port));
  return status;
}

bool NamesSeveral(absl::string_view target) {
  return absl::StartsWith(target, "dns:") || absl::StrContains(target, ',');
}

int CountListed(absl::string_view target, absl::Time deadline) {
  if (IsUnix(target) || !NamesSeveral(target)) return 0;
  const Addresses addresses = Parse(target);
  if (!absl::StartsWith(target, "dns:")) {
    std::set<std::pair<absl::string_view, absl::string_view>> distinct;
    for (const Address& address : addresses.replicas) distinct.emplace(address.host, address.port);
    return static_cast<int>(distinct.size());
  }
  if (!addresses.name_server.host.empty() || addresses.replicas.size() != 1) return 0;
  // getaddrinfo has no deadline, so it runs on a thread that can be left behind.
  std::packaged_task<int(const std::string&)> look_up(LookUpAndCount);
  std::future<int> count = look_up.get_future();
  std::thread(std::move(look_up), std::string(addresses.replicas.front().host)).detach();
  const bool known = count.wait_until(absl::ToChronoTime(deadline)) == std::future_status::ready;
  return known ? count.get() : 0;
}

std::string UnixPath(absl::string_view target) {
  if (absl::ConsumePrefix(&target, "unix-abstract:")) return '\0' + std::string(target);
  if (!absl::ConsumePrefix(&target, "unix:")) return "";
  return std::string(absl::StripPrefix(target, "//"));
}

bool IsLocal(absl::string_view target) {
  return IsUnix(target) || std::ranges::any_of(Parse(target).replicas, IsLoopback);
}

}  // namespace warpline::client
