#include "server/rpc/transport/connections.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace warpline::server {
namespace {

constexpr int64_t kSmallCallBytes = int64_t{40} << 10;
constexpr int64_t kMoreThanPings = 1024;

tcp_info InfoOf(int socket) {
  tcp_info info = {};
  socklen_t size = sizeof(info);
  if (socket >= 0) getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

}  // namespace

int64_t Traffic::received() const { return InfoOf(socket_).tcpi_bytes_received; }

int64_t Traffic::sent() const { return InfoOf(socket_).tcpi_bytes_acked; }

void Traffic::NoteMessage() {
  marked_calls_ = calls_.load();
  marked_received_ = received();
}

bool Traffic::OnlySmallCallsSince(const Mark& mark) const {
  return received() - mark.received < kSmallCallBytes * std::max<int64_t>(1, calls_ - mark.calls);
}

bool ProgressMeter::Advanced(int64_t count) {
  if (first_ < 0) first_ = last_ = count;
  if (count - last_ < kMoreThanPings || count - first_ > most_bytes_) return false;
  last_ = count;
  return true;
}

void Connections::Add(int socket) {
  sockaddr_storage address = {};
  socklen_t size = sizeof(address);
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  char numeric[NI_MAXHOST];
  char port[NI_MAXSERV];
  if (getpeername(socket, generic, &size) != 0 || address.ss_family == AF_UNIX ||
      getnameinfo(generic, size, numeric, sizeof(numeric), port, sizeof(port),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return;
  }
  const std::string host(absl::StripPrefix(numeric, "::ffff:"));
  const Lock lock(mutex_);
  if (const auto old = sockets_.extract(socket)) {
    const auto named = by_peer_.find(old.mapped().peer);
    if (named != by_peer_.end() && named->second == socket) by_peer_.erase(named);
  }
  std::erase_if(hosts_, [](const auto& one) { return one.second.use_count() == 1; });
  std::shared_ptr<Traffic::HostActivity>& activity = hosts_[host];
  if (activity == nullptr) activity = std::make_shared<Traffic::HostActivity>();
  const std::string peer = absl::StrCat(host, ":", port);
  sockets_[socket] = {peer, std::make_shared<Traffic>(socket, activity)};
  by_peer_[peer] = socket;
}

std::shared_ptr<Traffic> Connections::Find(const std::string& peer) const {
  // From "ipv4:1.2.3.4:5" or "ipv6:%5B::1%5D:5".
  const std::string bare =
      absl::StrReplaceAll(peer, {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", ""}, {"%5D", ""}});
  const Lock lock(mutex_);
  const auto found = by_peer_.find(bare);
  return found == by_peer_.end() ? std::make_shared<Traffic>() : sockets_.at(found->second).traffic;
}

}  // namespace warpline::server
