#include "client/transport/sockets.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"

namespace warpline::client {
namespace {

// A search looks at every descriptor, and many streams may be measuring at once.
constexpr absl::Duration kBetweenSearches = absl::Seconds(1);
// A Unix socket that stays full and unread for this many looks is stuck.
constexpr int kLooks = 40;
constexpr absl::Duration kBetweenLooks = absl::Milliseconds(5);

bool LeadsTo(int fd, const std::string& peer) {
  sockaddr_storage storage = {};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  char host[NI_MAXHOST];
  char port[NI_MAXSERV];
  if (getpeername(fd, address, &size) != 0 || address->sa_family == AF_UNIX ||
      getnameinfo(address, size, host, sizeof(host), port, sizeof(port),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return false;
  }
  // gRPC reaches IPv4 addresses through IPv6 sockets, and escapes the brackets of IPv6 ones.
  return absl::EndsWith(absl::StrReplaceAll(peer, {{"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}}),
                        absl::StrCat(":", absl::StripPrefix(host, "::ffff:"), ":", port));
}

// Passes `use` a descriptor for the socket, if it is still open.
void With(const Socket& socket, absl::FunctionRef<void(int fd)> use) {
  // This check keeps us from closing a copy of somebody's file, which would drop its locks.
  if (!socket.IsOpen()) return;
  // A copy of the descriptor cannot change its meaning between the check and the use.
  const Socket copy = {fcntl(socket.fd, F_DUPFD_CLOEXEC, 0), socket.inode};
  if (copy.fd < 0) return;
  if (copy.IsOpen()) use(copy.fd);
  close(copy.fd);
}

void Reset(int fd) {
  const linger discard = {.l_onoff = 1, .l_linger = 0};
  setsockopt(fd, SOL_SOCKET, SO_LINGER, &discard, sizeof(discard));
  shutdown(fd, SHUT_RDWR);
}

int Backlog(int fd) {
  int backlog = 0;
  return ioctl(fd, SIOCOUTQ, &backlog) == 0 ? backlog : 0;
}

// The socket's backlog if it has no room for another write, and otherwise nothing.
std::optional<int> BacklogIfFull(const Socket& socket) {
  std::optional<int> backlog;
  With(socket, [&](int fd) {
    if (pollfd room = {.fd = fd, .events = POLLOUT}; poll(&room, 1, 0) == 0) backlog = Backlog(fd);
  });
  return backlog;
}

// Cuts the sockets that are full, and that stay exactly as full for `looks` more looks.
void CutStuck(const std::vector<Socket>& sockets, int looks) {
  std::vector<std::pair<Socket, int>> stuck;
  for (const Socket& socket : sockets) {
    if (const auto backlog = BacklogIfFull(socket)) stuck.emplace_back(socket, *backlog);
  }
  for (; looks > 0 && !stuck.empty(); --looks) {
    absl::SleepFor(kBetweenLooks);
    std::erase_if(stuck, [](const auto& one) { return BacklogIfFull(one.first) != one.second; });
  }
  for (const auto& [socket, backlog] : stuck) With(socket, Reset);
}

}  // namespace

bool Traffic::MovedSince(const Traffic& before) const {
  // A socket that closes takes its backlog with it, though the server did nothing.
  if (sockets != before.sockets) return received > before.received;
  // The kernel of a paused server still takes pings and small requests, so those prove nothing.
  constexpr int64_t kSmallBytes = 1024;
  return received != before.received ||
         (before.backlog > kSmallBytes &&
          (acknowledged > before.acknowledged || backlog < before.backlog));
}

int Sockets::Count() { return finder_.exact() ? static_cast<int>(To("").size()) : 1; }

Traffic Sockets::Measure(const std::string& peer) {
  Traffic sum;
  for (const Socket& socket : To(peer, kBetweenSearches)) {
    With(socket, [&](int fd) {
      sum.sockets += socket.inode;
      sum.backlog += Backlog(fd);
      tcp_info info = {};
      socklen_t size = sizeof(info);
      if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return;
      sum.tcp = true;
      sum.received += info.tcpi_bytes_received;
      sum.acknowledged += info.tcpi_bytes_acked;
    });
  }
  return sum;
}

void Sockets::Cut(const std::string& peer) {
  if (!finder_.exact()) return CutFull();
  for (const Socket& socket : To(peer)) With(socket, Reset);
}

void Sockets::CutFull() { CutStuck(To(""), finder_.exact() ? 0 : kLooks); }

std::vector<Socket> Sockets::To(const std::string& peer, absl::Duration max_age) {
  const std::lock_guard lock(mutex_);
  const size_t closed = std::erase_if(found_, [](const Socket& one) { return !one.IsOpen(); });
  if (closed > 0 || absl::AbsDuration(absl::Now() - searched_) >= max_age) {
    found_ = finder_.Find();
    searched_ = absl::Now();
  }
  std::vector<Socket> matching = found_;
  std::erase_if(matching, [&](const Socket& one) { return !LeadsTo(one.fd, peer); });
  return matching.empty() ? found_ : matching;
}

}  // namespace warpline::client
