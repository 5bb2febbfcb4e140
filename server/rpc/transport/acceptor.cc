#include "server/rpc/transport/acceptor.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>

namespace warpline::server {
namespace {

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

ino_t InodeOf(int descriptor) {
  struct stat status = {};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

// A Unix socket outlives its server.
void RemoveIfAbandoned(const sockaddr_un& address) {
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  std::error_code ignored;
  if (connect(probe, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 &&
      errno == ECONNREFUSED && std::filesystem::is_socket(address.sun_path, ignored)) {
    unlink(address.sun_path);
  }
  close(probe);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Listen(const std::string& flag,
                                                           const Address& address) {
  const auto failure = [context = flag + ": " + address.Text()] {
    return absl::ErrnoToStatus(errno, context);
  };
  sockaddr_storage bound = address.socket;
  auto* const generic = reinterpret_cast<sockaddr*>(&bound);
  socklen_t size = bound.ss_family == AF_UNIX ? sizeof(sockaddr_un) : sizeof(bound);
  if (bound.ss_family == AF_UNIX) RemoveIfAbandoned(reinterpret_cast<sockaddr_un&>(bound));
  const int listener = socket(bound.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (listener < 0) return failure();
  std::unique_ptr<Acceptor> acceptor(new Acceptor(listener));
  SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  SetOption(listener, IPPROTO_TCP, TCP_NODELAY, 1);  // Accepted sockets inherit it.
  if (bind(listener, generic, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, generic, &size) != 0) {
    return failure();
  }
  // The port is at the same offset for both IP families.
  acceptor->address_ = address.Text(ntohs(reinterpret_cast<sockaddr_in&>(bound).sin_port));
  return acceptor;
}

Acceptor::~Acceptor() {
  shutdown(listener_, SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
  close(listener_);
}

void Acceptor::Start(int64_t most, std::function<void(int)> take) {
  thread_ = std::thread([this, most, take = std::move(take)] {
    while (true) {
      const int socket = accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (socket < 0) {
        if (errno == EINVAL) return;  // Shut down.
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      } else if (HasRoom(most)) {
        handed_over_[socket] = InodeOf(socket);
        take(socket);
      } else {
        close(socket);
      }
    }
  });
}

bool Acceptor::HasRoom(int64_t most) {
  if (std::ssize(handed_over_) >= most) {
    std::erase_if(handed_over_, [](const auto& one) { return InodeOf(one.first) != one.second; });
  }
  return std::ssize(handed_over_) < most;
}

}  // namespace warpline::server
