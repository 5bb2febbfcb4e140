#include "server/rpc/region_listener.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "server/base/errors.h"
#include "server/rpc/protocol.h"

namespace warpline::server {
namespace {

constexpr size_t kKeyDigits = 32;
// How often to look whether a removed region's last request has finished.
constexpr int kLookAgainMs = 10;

}  // namespace

absl::StatusOr<std::unique_ptr<RegionListener>> RegionListener::Start(const std::string& path,
                                                                      Services& services) {
  const std::optional<sockaddr_un> address = RegionSocketAddress(path);
  if (!address) return Invalid("the socket's path is too long to have .regions added");
  // Whoever has the gRPC socket has this one too, so an old one is abandoned.
  if (std::error_code ignored; std::filesystem::is_socket(address->sun_path, ignored)) {
    unlink(address->sun_path);
  }
  Descriptor listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (bind(listener.get(), reinterpret_cast<const sockaddr*>(&*address), sizeof(*address)) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(errno, address->sun_path);
  }
  return std::unique_ptr<RegionListener>(new RegionListener(std::move(listener), services));
}

RegionListener::RegionListener(Descriptor listener, Services& services)
    : listener_(std::move(listener)), services_(services), thread_([this] { Serve(); }) {}

RegionListener::~RegionListener() {
  stopping_ = true;
  shutdown(listener_.get(), SHUT_RDWR);  // Wakes the thread.
  thread_.join();
}

void RegionListener::Serve() {
  while (!stopping_) {
    std::vector<pollfd> waits;
    waits.reserve(connections_.size() + 1);
    for (const Connection& one : connections_) waits.push_back({one.socket.get(), POLLIN});
    waits.push_back({listener_.get(), POLLIN});
    poll(waits.data(), waits.size(), services_.regions.FreeUnused() ? kLookAgainMs : -1);
    for (size_t i = 0; i < connections_.size(); ++i) {
      if (waits[i].revents == 0 || Answer(connections_[i])) continue;
      services_.regions.RemoveAll(connections_[i].key);
      connections_[i] = {};
    }
    std::erase_if(connections_, [](const Connection& one) { return one.socket.get() < 0; });
    if (waits.back().revents != 0) Accept();
  }
}

void RegionListener::Accept() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (socket.get() < 0) {
    // Out of descriptors, most likely, and poll would return at once.
    std::this_thread::sleep_for(std::chrono::milliseconds(kLookAgainMs));
  } else if (std::ssize(connections_) < services_.limits.max_connections) {
    connections_.push_back({std::move(socket)});
  }
}

bool RegionListener::Answer(Connection& connection) {
  const std::optional<Packet> packet = ReceivePacket(connection.socket.get());
  if (!packet) return false;
  const absl::Status status = Apply(connection, *packet);
  services_.regions.FreeUnused();
  services_.Record({.connection = "unix"}, {kRegion, status});
  v1::RegionResponse response;
  response.set_replica(services_.replica);
  if (!status.ok()) *response.mutable_error() = ErrorReply(status).message.error();
  return SendPacket(connection.socket.get(), response.SerializeAsString());
}

absl::Status RegionListener::Apply(Connection& connection, const Packet& packet) {
  v1::RegionRequest request;
  if (!request.ParseFromString(packet.bytes)) return Invalid("the packet is not a RegionRequest");
  const std::string& key = request.key();
  if (key.size() != kKeyDigits || !std::ranges::all_of(key, absl::ascii_isxdigit)) {
    return Invalid("key: expected ", kKeyDigits, " hex digits");
  }
  if (key != connection.key) {
    if (!connection.key.empty()) return Invalid("key: differs from this connection's first");
    if (std::ranges::find(connections_, key, &Connection::key) != connections_.end()) {
      return Retryable(absl::AlreadyExistsError("key: another connection has it"));
    }
    connection.key = key;
  }
  if (request.has_remove()) return services_.regions.Remove(key, request.remove());
  if (!request.has_add()) return Invalid("change: missing; set add or remove");
  return services_.regions.Add(key, request.add(), packet.descriptor.get());
}

}  // namespace warpline::server
