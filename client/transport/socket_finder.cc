#include "client/transport/socket_finder.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <mutex>
#include <numeric>
#include <set>

#include "absl/strings/numbers.h"
#include "client/runtime/call_context.h"
#include "client/transport/target.h"

namespace warpline::client {
namespace {

// The keepalive timeouts of this process's channels. They are odd, and a program's own channels
// have round ones. They start at random, in case the process has a second copy of this library.
class Marks {
 public:
  static Marks& Get() {
    static auto* const marks = new Marks;
    return *marks;
  }

  int Take() {
    const std::lock_guard lock(mutex_);
    for (;;) {
      const int mark = 300'001 + 2 * static_cast<int>(next_++ % 100'000);
      if (used_.insert(mark).second) return mark;
    }
  }

  void Release(int mark) {
    const std::lock_guard lock(mutex_);
    used_.erase(mark);
  }

 private:
  std::mutex mutex_;
  uint64_t next_ = RandomBits();
  std::set<int> used_;
};

ino_t InodeOf(int fd) {
  struct stat info = {};
  return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

std::vector<int> Descriptors() {
  std::vector<int> descriptors;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    if (int fd = 0; absl::SimpleAtoi(entry->path().filename().native(), &fd)) {
      descriptors.push_back(fd);
    }
  }
  if (!error) return descriptors;
  // There is no /proc, or no descriptor left to read it with.
  descriptors.resize(std::clamp<int64_t>(sysconf(_SC_OPEN_MAX), 1 << 10, 1 << 16));
  std::iota(descriptors.begin(), descriptors.end(), 0);
  return descriptors;
}

// The name that the other end of a Unix socket was bound to, or nothing.
std::string UnixPeerName(int fd) {
  sockaddr_un address = {};
  socklen_t size = sizeof(address);
  if (getpeername(fd, reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      address.sun_family != AF_UNIX || size <= offsetof(sockaddr_un, sun_path)) {
    return "";
  }
  std::string name(address.sun_path,
                   std::min(size - offsetof(sockaddr_un, sun_path), sizeof(address.sun_path)));
  if (name.front() != '\0' && name.back() == '\0') name.pop_back();
  return name;
}

// The kernel answers this, even while the server is paused.
std::string AskUnixServerItsName(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t length = path.copy(address.sun_path, sizeof(address.sun_path));
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (probe < 0) return "";
  const bool connected = connect(probe, reinterpret_cast<sockaddr*>(&address),
                                 offsetof(sockaddr_un, sun_path) + length) == 0;
  std::string name = connected ? UnixPeerName(probe) : "";
  close(probe);
  return name;
}

}  // namespace

bool Socket::IsOpen() const { return InodeOf(fd) == inode; }

SocketFinder::SocketFinder(const std::string& target)
    : mark_(Marks::Get().Take()), unix_path_(UnixPath(target)) {}

SocketFinder::~SocketFinder() { Marks::Get().Release(mark_); }

std::vector<Socket> SocketFinder::Find() {
  std::vector<Socket> sockets;
  for (const int fd : Descriptors()) {
    const Socket socket = {fd, InodeOf(fd)};
    if (socket.inode != 0 && Matches(fd) && socket.IsOpen()) sockets.push_back(socket);
  }
  return sockets;
}

bool SocketFinder::Matches(int fd) {
  if (!exact()) return LeadsToUnixServer(UnixPeerName(fd));
  int timeout = 0;
  socklen_t size = sizeof(timeout);
  return getsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout, &size) == 0 && timeout == mark_;
}

bool SocketFinder::LeadsToUnixServer(const std::string& peer_name) {
  if (peer_name.empty()) return false;
  if (peer_name == unix_path_) return true;
  // Through a link or another container's mount, the server knows its socket by another path.
  if (server_name_.empty()) server_name_ = AskUnixServerItsName(unix_path_);
  return peer_name == server_name_;
}

}  // namespace warpline::client
