#include "client/transport/stream_pool.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// Beyond a full turn, since round_robin starts anew each time another replica connects.
constexpr int64_t kSpareProbes = 2;

// How long a search waits for addresses that are connecting. A paused replica never finishes that.
constexpr absl::Duration kSearchTime = absl::Seconds(1);

}  // namespace

StreamPool::Lease::Lease(StreamPool& pool, size_t connection, uint64_t generation,
                         std::unique_ptr<WholeStream> stream)
    : pool_(&pool), connection_(connection), generation_(generation), stream_(std::move(stream)) {}

StreamPool::Lease::~Lease() {
  if (stream_ != nullptr) pool_->Return(*this);
}

StreamPool::StreamPool(Transport& transport, int connections, absl::Duration max_stream_age)
    : transport_(transport), max_stream_age_(max_stream_age), connections_(connections) {}

absl::StatusOr<StreamPool::Lease> StreamPool::Take(CallContext& call) {
  Channel used;
  return TakeOrOpen(call, [](const std::string&) { return true; }, /*explore=*/true, used);
}

absl::StatusOr<StreamPool::Lease> StreamPool::Take(CallContext& call, const std::string& replica) {
  WARPLINE_ASSIGN_OR_RETURN(std::optional<Lease> lease,
                            Search(call, [&](const std::string& one) { return one == replica; }));
  if (lease) return *std::move(lease);
  return absl::UnavailableError("a replica stopped taking new streams");
}

absl::StatusOr<std::optional<StreamPool::Lease>> StreamPool::Search(CallContext& call,
                                                                    Wanted wanted) {
  const absl::Time give_up = Now() + kSearchTime;
  std::set<std::string> peers_seen;
  for (int misses = 1;; ++misses) {
    Channel used;
    WARPLINE_ASSIGN_OR_RETURN(Lease lease, TakeOrOpen(call, wanted, /*explore=*/false, used));
    if (used == nullptr || wanted(lease.replica())) return lease;
    const bool is_new = peers_seen.insert(lease.stream().peer()).second;
    lease.set_idle(is_new);  // More streams to that replica would only pile up.
    const int addresses = used->sockets->Count();
    if (std::ssize(peers_seen) >= addresses) break;
    if (misses <= 2 * addresses) continue;
    if (Now() >= give_up) break;
    call.Sleep(absl::Milliseconds(10));
  }
  // Behind a load balancer, each connection may lead to another replica.
  const std::lock_guard lock(mutex_);
  for (Connection& connection : connections_) {
    if (std::unique_ptr<WholeStream> idle = TakeIdle(connection, wanted)) {
      ++connection.leases;
      return Lend(&connection - connections_.data(), connection.generation, std::move(idle));
    }
  }
  return std::nullopt;
}

absl::StatusOr<StreamPool::Lease> StreamPool::TakeOrOpen(CallContext& call, Wanted wanted,
                                                         bool explore, Channel& used) {
  std::vector<Channel> retired;
  Streams closing;
  std::unique_lock lock(mutex_);
  if (const uint64_t doubts = transport_.liveness().doubts(); doubts != doubts_) {
    doubts_ = doubts;
    Reconnect(closing, retired);
  }
  const auto least_busy = std::ranges::min_element(connections_, {}, &Connection::leases);
  const size_t index = least_busy - connections_.begin();
  Connection& connection = *least_busy;
  ++connection.leases;
  if (Now() >= connection.expiry) Renew(connection, closing);
  const uint64_t generation = connection.generation;
  if (explore && connection.probes_left > 0) {
    --connection.probes_left;
  } else if (std::unique_ptr<WholeStream> idle = TakeIdle(connection, wanted)) {
    return Lend(index, generation, std::move(idle));
  }

  if (connection.channel == nullptr) connection.channel = transport_.NewChannel();
  used = connection.channel;
  lock.unlock();
  closing.clear();
  absl::StatusOr<std::unique_ptr<WholeStream>> opened = transport_.OpenRun(call, used);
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
  if (absl::IsUnavailable(opened.status()) && connection.channel == used) {
    connection.channel = nullptr;
  }
  return opened.status();
}

std::set<std::string> StreamPool::IdleReplicas() {
  std::set<std::string> replicas;
  const std::lock_guard lock(mutex_);
  for (const Connection& connection : connections_) {
    for (const auto& stream : connection.idle) replicas.insert(stream->replica());
  }
  return replicas;
}

void StreamPool::Forget(const std::string& replica) {
  const auto is_it = [&](const std::string& one) { return one == replica; };
  Streams closing;
  const std::lock_guard lock(mutex_);
  for (Connection& connection : connections_) {
    while (auto stream = TakeIdle(connection, is_it)) closing.push_back(std::move(stream));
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
  std::ranges::move(connection.idle, std::back_inserter(closing));
  connection.idle.clear();
  // The first generations are brief, because they may begin before every replica has connected.
  connection.lifetime = std::min(max_stream_age_, 4 * connection.lifetime);
  connection.expiry = Now() + connection.lifetime;
  ++connection.generation;
  connection.replicas_seen.clear();
  std::erase_if(replicas_, [](const auto& entry) { return entry.second.leases == 0; });
}

void StreamPool::Reconnect(Streams& closing, std::vector<Channel>& retired) {
  for (Connection& connection : connections_) {
    retired.push_back(std::move(connection.channel));
    connection.lifetime = Connection().lifetime;
    Renew(connection, closing);
  }
}

std::unique_ptr<WholeStream> StreamPool::TakeIdle(Connection& connection, Wanted wanted) {
  // Newest first, so that a lone caller stays on one stream for each replica.
  auto idle = std::views::reverse(connection.idle);
  const auto found = std::ranges::min_element(idle, {}, [&](const auto& stream) {
    return std::pair(!wanted(stream->replica()), replicas_[stream->replica()]);
  });
  if (found == idle.end() || !wanted((*found)->replica())) return nullptr;
  std::unique_ptr<WholeStream> stream = std::move(*found);
  connection.idle.erase(std::next(found).base());
  return stream;
}

StreamPool::Lease StreamPool::Lend(size_t connection, uint64_t generation,
                                   std::unique_ptr<WholeStream> stream) {
  Load& load = replicas_[stream->replica()];
  ++load.leases;
  load.last_turn = ++turn_;
  return {*this, connection, generation, std::move(stream)};
}

}  // namespace warpline::client
