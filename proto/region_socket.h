// The socket over which a caller gives the server shared memory. See RegionRequest in the proto.
#ifndef WARPLINE_PROTO_REGION_SOCKET_H_
#define WARPLINE_PROTO_REGION_SOCKET_H_

#include <sys/un.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <utility>

namespace warpline {

// The metadata in which a call gives its key.
inline constexpr char kRegionsKeyHeader[] = "warpline-regions";

// Owns a file descriptor. Negative means none.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_ = -1;
};

// Where the socket is, for a server that listens on `path`. Nothing if that would be too long.
std::optional<sockaddr_un> RegionSocketAddress(const std::string& path);

struct Packet {
  std::string bytes;
  Descriptor descriptor;  // The first, if it came with any.
};

// Neither waits. They fail if the socket has no room or no packet, and once it is closed.
bool SendPacket(int socket, const std::string& bytes, int descriptor = -1);
std::optional<Packet> ReceivePacket(int socket);

}  // namespace warpline

#endif  // WARPLINE_PROTO_REGION_SOCKET_H_
