// Decides when a replica that says nothing is lost. gRPC's own rule, a time limit on the answer to
// a ping, fails both ways: the ping waits behind a slow upload, and is never sent behind a stuck
// one.
#ifndef WARPLINE_CLIENT_TRANSPORT_LIVENESS_H_
#define WARPLINE_CLIENT_TRANSPORT_LIVENESS_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/transport/sockets.h"

namespace warpline::client {

// gRPC pings a quiet connection this often, so a server that is only computing is still heard.
// Servers accept a ping every 5 s.
inline constexpr int kPingSeconds = 6;

// When a client last heard from one replica or address, on any stream. Thread-safe.
class Heard {
 public:
  void Now();
  absl::Time last() const { return absl::FromUnixNanos(nanos_); }

  std::atomic<bool> probing = false;  // Somebody is trying it on a new connection.

 private:
  std::atomic<int64_t> nanos_ = 0;
};

// What all of a client's streams have heard. Thread-safe.
class Liveness {
 public:
  std::shared_ptr<Heard> OfReplica(const std::string& replica);
  std::shared_ptr<Heard> OfPeer(const std::string& peer);

  // Whether more than one replica has answered lately.
  bool several() const { return several_; }

  // Says that a replica may be paused. The stream pool then makes new connections. gRPC uses a
  // connection only once its server has spoken, so those leave the replica out until it wakes.
  void Doubt();
  // Doubts if there are other replicas, and this one has been silent since a request was `sent`.
  void NoteTimeout(const std::string& replica, absl::Time sent);
  // Grows with each Doubt, at most once a second.
  uint64_t doubts() const { return doubts_; }

 private:
  using Table = std::map<std::string, std::shared_ptr<Heard>>;
  static std::shared_ptr<Heard> Find(Table& table, const std::string& key);

  std::mutex mutex_;
  Table replicas_;
  Table peers_;
  absl::Time last_doubt_ = absl::InfinitePast();
  std::atomic<bool> several_ = false;
  std::atomic<uint64_t> doubts_ = 0;
};

// The silence during one wait on a stream. Not thread-safe.
class Silence {
 public:
  // The replica is lost after `limit`. `unanswered_bytes` is the stream's count of what it has
  // sent since its last reply, and may grow during the wait.
  Silence(absl::Time start, absl::Duration limit, const int64_t& unanswered_bytes)
      : limit_(limit), unanswered_bytes_(unanswered_bytes), moved_(start) {}

  // Takes a new reading of the stream's socket, and when its replica was last heard elsewhere.
  // UNAVAILABLE once the stream should be given up.
  absl::Status Update(absl::Time now, const Traffic& traffic, absl::Time heard);

  // How long there has been no sign of the replica, as of the last Update.
  absl::Duration length() const { return length_; }
  absl::Duration left() const { return limit_ - length_; }

 private:
  const absl::Duration limit_;
  const int64_t& unanswered_bytes_;
  absl::Time moved_;
  std::optional<Traffic> traffic_;
  absl::Duration length_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_LIVENESS_H_
