#include "proto/region_socket.h"

#include <sys/socket.h>

#include <cstring>

namespace warpline {
namespace {

constexpr size_t kMaxPacketBytes = 1024;

// Room for exactly one descriptor. The kernel closes any more that a packet brings.
struct Control {
  alignas(cmsghdr) char bytes[CMSG_LEN(sizeof(int))] = {};
};

}  // namespace

std::optional<sockaddr_un> RegionSocketAddress(const std::string& path) {
  const std::string own = path + ".regions";
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (own.size() >= sizeof(address.sun_path)) return std::nullopt;
  own.copy(address.sun_path, own.size());
  return address;
}

bool SendPacket(int socket, const std::string& bytes, int descriptor) {
  iovec content = {const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message = {.msg_iov = &content, .msg_iovlen = 1};
  Control control;
  if (descriptor >= 0) {
    message.msg_control = control.bytes;
    message.msg_controllen = sizeof(control.bytes);
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    *rights = {sizeof(control.bytes), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(descriptor));
  }
  return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

std::optional<Packet> ReceivePacket(int socket) {
  Packet packet{std::string(kMaxPacketBytes, '\0')};
  iovec content = {packet.bytes.data(), packet.bytes.size()};
  Control control;
  msghdr message = {.msg_iov = &content,
                    .msg_iovlen = 1,
                    .msg_control = control.bytes,
                    .msg_controllen = sizeof(control.bytes)};
  const ssize_t size = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0) return std::nullopt;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message); rights != nullptr &&
                                                       rights->cmsg_type == SCM_RIGHTS &&
                                                       rights->cmsg_len == sizeof(control.bytes)) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(descriptor));
    packet.descriptor = Descriptor(descriptor);
  }
  if (size == 0) return std::nullopt;
  packet.bytes.resize(size);
  return packet;
}

}  // namespace warpline
