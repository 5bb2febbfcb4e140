#include "client/transport/stream_pool.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "absl/time/clock.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// Beyond a full turn, since round_robin starts anew each time another replica connects.
constexpr int64_t kSpareProbes = 2;

}  // namespace

StreamPool::Lease::Lease(StreamPool& pool, size_t connection, uint64_t generation,
                         std::unique_ptr<RunStream> stream)
    : pool_(pool), connection_(connection), generation_(generation), stream_(std::move(stream)) {}

StreamPool::Lease::~Lease() {
  if (stream_ != nullptr) pool_.Return(*this);
}

StreamPool::StreamPool(Transport& transport, int connections, absl::Duration max_stream_age)
    : transport_(transport), max_stream_age_(max_stream_age), connections_(connections) {}

absl::StatusOr<StreamPool::Lease> StreamPool::Take(CallContext& call) {
  return TakeOrOpen(call, "");
}

absl::StatusOr<StreamPool::Lease> StreamPool::Take(CallContext& call, const std::string& replica) {
  for (size_t misses = 0;; ++misses) {
    WARPLINE_ASSIGN_OR_RETURN(Lease lease, TakeOrOpen(call, replica));
    if (lease.replica() == replica) return lease;
    const std::lock_guard lock(mutex_);
    if (misses > 4 * replicas_.size()) {
      return absl::UnavailableError("a replica stopped taking new streams");
    }
  }
}

absl::StatusOr<StreamPool::Lease> StreamPool::TakeOrOpen(CallContext& call,
                                                         const std::string& replica) {
  Streams closing;
  std::unique_lock lock(mutex_);
  const auto least_busy = std::ranges::min_element(connections_, {}, &Connection::leases);
  const size_t index = least_busy - connections_.begin();
  Connection& connection = *least_busy;
  ++connection.leases;
  if (absl::Now() >= connection.expiry) Renew(connection, closing);
  const uint64_t generation = connection.generation;
  if (replica.empty() && connection.probes_left > 0) {
    --connection.probes_left;
  } else if (std::unique_ptr<RunStream> idle = TakeIdle(connection, replica)) {
    return Lend(index, generation, std::move(idle));
  }

  if (connection.channel == nullptr) connection.channel = transport_.NewChannel();
  const Channel channel = connection.channel;
  lock.unlock();
  closing.clear();
  absl::StatusOr<std::unique_ptr<RunStream>> opened = transport_.OpenRun(call, channel);
  lock.lock();

  if (opened.ok()) {
    if (connection.replicas_seen.insert((*opened)->replica()).second) {
      connection.probes_left = std::ssize(connection.replicas_seen) + kSpareProbes;
    }
    return Lend(index, generation, *std::move(opened));
  }
  --connection.leases;
  connection.probes_left = 0;
  // A channel reconnects only while somebody polls it, and fails calls until then. A new one makes
  // the next call wait for its attempt.
  if (absl::IsUnavailable(opened.status()) && connection.channel == channel) {
    connection.channel = nullptr;
  }
  return opened.status();
}

void StreamPool::Forget(const std::string& replica) {
  Streams closing;
  const std::lock_guard lock(mutex_);
  for (Connection& connection : connections_) {
    while (auto stream = TakeIdle(connection, replica)) closing.push_back(std::move(stream));
  }
}

void StreamPool::Return(Lease& lease) {
  const std::lock_guard lock(mutex_);
  Connection& connection = connections_[lease.connection_];
  --connection.leases;
  --replicas_[lease.replica()].leases;
  if (lease.idle_ && lease.generation_ == connection.generation) {
    connection.idle.push_back(std::move(lease.stream_));
  }
}

void StreamPool::Renew(Connection& connection, Streams& closing) {
  closing = std::exchange(connection.idle, {});
  // The first generations are brief, because they may begin before every replica has connected.
  connection.lifetime = std::min(max_stream_age_, 4 * connection.lifetime);
  connection.expiry = absl::Now() + connection.lifetime;
  ++connection.generation;
  connection.replicas_seen.clear();
  std::erase_if(replicas_, [](const auto& entry) { return entry.second.leases == 0; });
}

std::unique_ptr<RunStream> StreamPool::TakeIdle(Connection& connection,
                                                const std::string& replica) {
  // Newest first, so that a lone caller stays on one stream for each replica.
  auto idle = std::views::reverse(connection.idle);
  const auto load = [&](const auto& stream) { return replicas_[stream->replica()]; };
  const auto wanted = [&](const auto& stream) { return stream->replica() == replica; };
  const auto found = replica.empty() ? std::ranges::min_element(idle, {}, load)
                                     : std::ranges::find_if(idle, wanted);
  if (found == idle.end()) return nullptr;
  std::unique_ptr<RunStream> stream = std::move(*found);
  connection.idle.erase(std::next(found).base());
  return stream;
}

StreamPool::Lease StreamPool::Lend(size_t connection, uint64_t generation,
                                   std::unique_ptr<RunStream> stream) {
  Load& load = replicas_[stream->replica()];
  ++load.leases;
  load.last_turn = ++turn_;
  return {*this, connection, generation, std::move(stream)};
}

}  // namespace warpline::client
