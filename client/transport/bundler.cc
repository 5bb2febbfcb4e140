#include "client/transport/bundler.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "client/transport/seat.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// Calls share streams once there are more than this many for each connection.
constexpr int kCallsAlone = 3;
// One thread drives each carrier, so the calls are spread over at least this many.
constexpr int kLeastCarriers = 4;
// Another carrier starts when each has this many riders. Several replicas need more carriers, or
// some of them would have no work.
constexpr int kRiders = 64;
constexpr int kRidersAmongReplicas = 8;
// Carriers are replaced this often, so that they follow the pool's choice of replicas.
constexpr absl::Duration kCarrierAge = absl::Milliseconds(500);
constexpr absl::Duration kWaitForFirstCarrier = absl::Seconds(1);
// Enough for those that wait out a paused replica.
constexpr int kMaxDrivers = 4096;

}  // namespace

Bundler::Bundler(StreamPool& streams, Liveness& liveness, int connections)
    : streams_(streams), liveness_(liveness), connections_(connections), drivers_(kMaxDrivers) {}

bool Bundler::crowded() const { return small_calls_ > kCallsAlone * connections_; }

absl::StatusOr<StreamPool::Lease> Bundler::Take(CallContext& call) {
  // A driver that took a seat might wait for itself.
  if (!crowded() || Carrier::DrivenHere() != nullptr) return streams_.Take(call);
  std::shared_ptr<Carrier> emptiest = Emptiest();
  if (!HasRoom(emptiest.get()) && !starting_.exchange(true)) return StartCarrier(call);
  if (emptiest == nullptr) {
    // Or each call of a first burst would open a stream of its own.
    const absl::Time give_up = Now() + kWaitForFirstCarrier;
    while (starting_ && call.status().ok() && Now() < give_up) call.Sleep(absl::Microseconds(200));
    emptiest = Emptiest();
  }
  std::optional<Carrier::Ticket> ticket = emptiest ? emptiest->Board() : std::nullopt;
  if (!ticket) return streams_.Take(call);
  return StreamPool::Lease(MakeSeat(*std::move(ticket), liveness_));
}

std::optional<Carrier::Ticket> Bundler::BoardAtOnce() {
  // A callback's next call stays on its thread. The rider that it follows has yet to leave.
  Carrier* const here = Carrier::DrivenHere();
  if (here != nullptr && here->pool() == &streams_ && !here->old(Now()) &&
      here->riders() <= MostRiders()) {
    return here->Board();
  }
  const std::shared_ptr<Carrier> emptiest = Emptiest();
  if (emptiest == nullptr || !(HasRoom(emptiest.get()) || starting_)) return std::nullopt;
  return emptiest->Board();
}

std::shared_ptr<Carrier> Bundler::Emptiest() {
  const auto rank = [now = Now()](const Carrier& one) {
    return std::pair(one.old(now), one.riders());
  };
  std::shared_ptr<Carrier> emptiest;
  std::vector<std::shared_ptr<Carrier>> held;  // So that no stream is closed under the lock.
  const std::lock_guard lock(mutex_);
  held.reserve(open_.size());
  std::erase_if(open_, [&](const std::weak_ptr<Carrier>& weak) {
    const std::shared_ptr<Carrier>& carrier = held.emplace_back(weak.lock());
    if (carrier == nullptr || carrier->closed()) return true;
    if (emptiest == nullptr || rank(*carrier) < rank(*emptiest)) emptiest = carrier;
    return false;
  });
  return emptiest;
}

int Bundler::MostRiders() const {
  const int share = (small_calls_ + kLeastCarriers - 1) / kLeastCarriers;
  return std::clamp(share, kRidersAmongReplicas,
                    liveness_.several() ? kRidersAmongReplicas : kRiders);
}

bool Bundler::HasRoom(const Carrier* carrier) const {
  return carrier != nullptr && !carrier->old(Now()) && carrier->riders() < MostRiders();
}

absl::StatusOr<StreamPool::Lease> Bundler::StartCarrier(CallContext& call) {
  const absl::Cleanup over = [this] { starting_ = false; };
  WARPLINE_ASSIGN_OR_RETURN(StreamPool::Lease lease, streams_.Take(call));
  auto carrier = std::make_shared<Carrier>(std::move(lease), Now() + kCarrierAge);
  StreamPool::Lease seat(MakeSeat(carrier->Board().value(), liveness_));
  {
    const std::lock_guard lock(mutex_);
    open_.push_back(carrier);
  }
  drivers_.Post([carrier = std::move(carrier)] { carrier->Drive(); });
  return seat;
}

}  // namespace warpline::client
