// What gRPC does not say about a call: which connection it is on, and whether bytes are moving.
#ifndef WARPLINE_SERVER_RPC_TRANSPORT_CONNECTIONS_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_CONNECTIONS_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "server/base/clock.h"
#include "server/base/mutex.h"

namespace warpline::server {

// The traffic on one socket, by the kernel's own count. gRPC owns the socket. A Unix socket has no
// such count, so it always looks silent. Thread-safe.
class Traffic {
 public:
  // When a large message was last seen arriving from a machine.
  using HostActivity = std::atomic<Clock::time_point>;

  // The counts when the last whole message came in.
  struct Mark {
    int64_t received = 0;
    int64_t calls = 0;
  };

  explicit Traffic(int socket = -1,
                   std::shared_ptr<HostActivity> host = std::make_shared<HostActivity>())
      : socket_(socket), host_(std::move(host)) {}

  int64_t received() const;
  int64_t sent() const;  // And acknowledged.
  HostActivity& host() const { return *host_; }

  void NoteCall() { ++calls_; }
  void NoteMessage();
  Mark mark() const { return {marked_received_, marked_calls_}; }

  // Whether the calls that began after `mark` seem to have small messages. gRPC gives no message's
  // size before it has all of it. But a caller sends 64 KiB or more of a large one unasked.
  bool OnlySmallCallsSince(const Mark& mark) const;

 private:
  const int socket_;
  const std::shared_ptr<HostActivity> host_;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<int64_t> marked_received_ = 0;
  std::atomic<int64_t> marked_calls_ = 0;
};

// Tells a slow transfer from a stalled one, by a count of bytes on its connection. Other calls'
// bytes are in that count, so it gives up after far more than this transfer could need.
class ProgressMeter {
 public:
  explicit ProgressMeter(int64_t most_bytes = 0) : most_bytes_(most_bytes) {}

  // Whether `count` has grown, by more than pings explain, since this last said so.
  bool Advanced(int64_t count);

 private:
  int64_t most_bytes_;
  int64_t first_ = -1;
  int64_t last_ = -1;
};

// The accepted sockets, by gRPC's name for their peer. Thread-safe.
class Connections {
 public:
  void Add(int socket);

  // Never null.
  std::shared_ptr<Traffic> Find(const std::string& peer) const;

 private:
  struct Socket {
    std::string peer;
    std::shared_ptr<Traffic> traffic;
  };

  mutable Mutex mutex_;
  // An entry goes when its descriptor is used again, so the limit on sockets bounds all three.
  std::map<int, Socket> sockets_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int> by_peer_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<Traffic::HostActivity>> hosts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_CONNECTIONS_H_
