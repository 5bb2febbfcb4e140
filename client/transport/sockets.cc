#include "client/transport/sockets.h"

#include <fcntl.h>
#include <grpc/support/sync.h>
#include <grpcpp/support/channel_arguments.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

// ChannelArguments::SetSocketMutator is public, but gRPC does not install the header that defines
// its argument. These declarations match that type's binary layout.
// NOLINTBEGIN(readability-identifier-naming)
struct grpc_socket_mutator_vtable {
  bool (*on_socket)(int fd, grpc_socket_mutator* self);
  int (*order)(grpc_socket_mutator* left, grpc_socket_mutator* right);
  void (*on_last_reference)(grpc_socket_mutator* self);
  void (*unused)();
};
struct grpc_socket_mutator {
  const grpc_socket_mutator_vtable* functions;
  gpr_refcount references;
};
// NOLINTEND(readability-identifier-naming)

namespace warpline::client {
namespace {

// gRPC owns it, and shows it each socket before connecting.
struct Collector : grpc_socket_mutator {
  std::shared_ptr<Sockets> sockets;
};

constexpr grpc_socket_mutator_vtable kCollectorFunctions = {
    .on_socket =
        [](int fd, grpc_socket_mutator* self) {
          static_cast<Collector*>(self)->sockets->Add(fd);
          return true;
        },
    .order = [](grpc_socket_mutator* left,
                grpc_socket_mutator* right) { return int{left > right} - int{left < right}; },
    .on_last_reference = [](grpc_socket_mutator* self) { delete static_cast<Collector*>(self); }};

ino_t InodeOf(int fd) {
  struct stat info = {};
  return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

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

void Reset(int fd) {
  const linger discard = {.l_onoff = 1, .l_linger = 0};
  setsockopt(fd, SOL_SOCKET, SO_LINGER, &discard, sizeof(discard));
  shutdown(fd, SHUT_RDWR);
}

}  // namespace

bool Traffic::MovedSince(const Traffic& before) const {
  // The kernel of a paused server still takes pings and small requests, so those prove nothing.
  constexpr int64_t kSmallBytes = 1024;
  return received != before.received ||
         (before.backlog > kSmallBytes &&
          (acknowledged > before.acknowledged || backlog < before.backlog));
}

std::shared_ptr<Sockets> Sockets::Of(grpc::ChannelArguments& arguments) {
  auto sockets = std::make_shared<Sockets>();
  auto* collector = new Collector{{&kCollectorFunctions}, sockets};
  gpr_ref_init(&collector->references, 1);
  arguments.SetSocketMutator(collector);
  return sockets;
}

void Sockets::Add(int fd) {
  const std::lock_guard lock(mutex_);
  std::erase_if(sockets_, [](const Socket& old) { return InodeOf(old.fd) != old.inode; });
  sockets_.push_back({fd, InodeOf(fd)});
}

int Sockets::Count() {
  int count = 0;
  ForEach("", [&](int /*fd*/) { ++count; });
  return count;
}

Traffic Sockets::Measure(const std::string& peer) {
  Traffic sum;
  ForEach(peer, [&](int fd) {
    if (int backlog = 0; ioctl(fd, SIOCOUTQ, &backlog) == 0) sum.backlog += backlog;
    tcp_info info = {};
    socklen_t size = sizeof(info);
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return;
    sum.tcp = true;
    sum.received += info.tcpi_bytes_received;
    sum.acknowledged += info.tcpi_bytes_acked;
  });
  return sum;
}

void Sockets::Cut(const std::string& peer) { ForEach(peer, Reset); }

void Sockets::CutFull() {
  ForEach("", [](int fd) {
    if (pollfd room = {.fd = fd, .events = POLLOUT}; poll(&room, 1, 0) == 0) Reset(fd);
  });
}

void Sockets::ForEach(const std::string& peer, absl::FunctionRef<void(int fd)> visit) {
  const std::lock_guard lock(mutex_);
  const auto matches = [&](const Socket& socket) {
    return InodeOf(socket.fd) == socket.inode && LeadsTo(socket.fd, peer);
  };
  const bool all = std::ranges::none_of(sockets_, matches);
  for (const Socket& socket : sockets_) {
    // The first check keeps us from closing a copy of somebody's file, which would drop its locks.
    if (all ? InodeOf(socket.fd) != socket.inode : !matches(socket)) continue;
    // A copy of the descriptor cannot change its meaning between the check and the use.
    const int copy = fcntl(socket.fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) continue;
    if (InodeOf(copy) == socket.inode) visit(copy);
    close(copy);
  }
}

}  // namespace warpline::client
