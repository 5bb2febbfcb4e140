#include "client/transport/liveness.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace warpline::client {
namespace {

// One connection can die while its replica answers on others, so it has a limit of its own.
constexpr absl::Duration kConnectionLimit = absl::Seconds(20);

// The extra time for a request that has left our socket: a proxy may have taken it at once, and be
// passing it on slowly.
absl::Duration TimeToForward(int64_t bytes) {
  constexpr int64_t kSlowestBytesPerSecond = 32 << 10;
  return std::min(absl::Seconds(bytes / kSlowestBytesPerSecond), absl::Seconds(40));
}

absl::Status NoAnswer(absl::Duration limit) {
  return absl::UnavailableError(absl::StrCat("no answer within ", absl::FormatDuration(limit)));
}

}  // namespace

void Heard::Now() { nanos_ = absl::GetCurrentTimeNanos(); }

std::shared_ptr<Heard> Liveness::Find(Table& table, const std::string& key) {
  const absl::Time stale = absl::Now() - absl::Minutes(1);
  std::erase_if(table, [&](const auto& entry) {
    return entry.second.use_count() == 1 && entry.second->last() < stale;
  });
  std::shared_ptr<Heard>& heard = table[key];
  if (heard == nullptr) heard = std::make_shared<Heard>();
  return heard;
}

std::shared_ptr<Heard> Liveness::OfReplica(const std::string& replica) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Heard> heard = Find(replicas_, replica);
  several_ = replicas_.size() > 1;
  return heard;
}

std::shared_ptr<Heard> Liveness::OfPeer(const std::string& peer) {
  const std::lock_guard lock(mutex_);
  return Find(peers_, peer);
}

void Liveness::Doubt() {
  const std::lock_guard lock(mutex_);
  if (absl::Now() - last_doubt_ < absl::Seconds(1)) return;
  last_doubt_ = absl::Now();
  ++doubts_;
}

void Liveness::NoteTimeout(const std::string& replica, absl::Time sent) {
  if (several_ && OfReplica(replica)->last() < sent) Doubt();
}

absl::Status Silence::Update(absl::Time now, const Traffic& traffic, absl::Time heard) {
  if (traffic_ && traffic.MovedSince(*traffic_)) moved_ = now;
  traffic_ = traffic;
  length_ = now - std::max(moved_, heard);
  if (length_ >= limit_) return NoAnswer(limit_);
  // A Unix socket does not count what it receives, so it is not judged alone.
  if (!traffic.tcp) return absl::OkStatus();
  const absl::Duration own_limit =
      kConnectionLimit + TimeToForward(traffic.backlog > 0 ? 0 : unanswered_bytes_);
  return now - moved_ >= own_limit ? NoAnswer(own_limit) : absl::OkStatus();
}

}  // namespace warpline::client
