// Finds a channel's sockets among the process's descriptors, since gRPC does not give them out.
#ifndef WARPLINE_CLIENT_TRANSPORT_SOCKET_FINDER_H_
#define WARPLINE_CLIENT_TRANSPORT_SOCKET_FINDER_H_

#include <sys/types.h>

#include <string>
#include <vector>

namespace warpline::client {

// gRPC closes its descriptors without notice, so the inode tells whether a number was reused.
struct Socket {
  bool IsOpen() const;

  int fd;
  ino_t inode;
};

// gRPC copies a channel's keepalive timeout to each of its TCP sockets, as TCP_USER_TIMEOUT. So
// each channel gets a timeout that no other has, and its sockets are those that show it.
//
// A Unix socket carries no such mark. For a Unix target, this finds every socket of the process
// that leads to the same server. Not thread-safe.
class SocketFinder {
 public:
  explicit SocketFinder(const std::string& target);
  ~SocketFinder();
  SocketFinder(const SocketFinder&) = delete;
  SocketFinder& operator=(const SocketFinder&) = delete;

  // What the channel must be given: five minutes or a little more.
  int keepalive_timeout_ms() const { return mark_; }

  // Whether Find returns only the channel's own sockets.
  bool exact() const { return unix_path_.empty(); }

  // The sockets that are connected or connecting. It looks at every open descriptor.
  std::vector<Socket> Find();

 private:
  bool Matches(int fd);
  bool LeadsToUnixServer(const std::string& peer_name);

  const int mark_;
  const std::string unix_path_;
  std::string server_name_;  // What the Unix server calls its socket, once that is known.
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_SOCKET_FINDER_H_
