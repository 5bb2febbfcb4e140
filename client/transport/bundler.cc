#include "client/transport/bundler.h"

#include <cstdlib>
#include <utility>

#include "absl/time/clock.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

int Tune(const char* name, int usual) {  // TUNING
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : usual;
}

// Calls share streams once there are more than this many for each connection.
const int kCallsAlone = Tune("WL_ALONE", 2);
// Another carrier starts when each has this many riders. Several replicas need more carriers, or
// some of them would have no work.
const int kRiders = Tune("WL_RIDERS", 48);
constexpr int kRidersAmongReplicas = 8;
// Carriers are replaced this often, so that they follow the pool's choice of replicas.
constexpr absl::Duration kBoardingTime = absl::Milliseconds(100);
// Enough for those that wait out a paused replica.
constexpr int kMaxDrivers = 4096;

}  // namespace

Bundler::Bundler(StreamPool& streams, Liveness& liveness, int connections)
    : streams_(streams), liveness_(liveness), connections_(connections), drivers_(kMaxDrivers) {}

absl::StatusOr<StreamPool::Lease> Bundler::Take(CallContext& call) {
  if (small_calls_ <= kCallsAlone * connections_) return streams_.Take(call);
  std::vector<std::shared_ptr<Carrier>> held;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Carrier> emptiest = Emptiest(held);
  const int enough = liveness_.several() ? kRidersAmongReplicas : kRiders;
  const bool start = !starting_ && (emptiest == nullptr || emptiest->riders() >= enough);
  starting_ |= start;
  lock.unlock();
  if (start) return StartCarrier(call);
  std::unique_ptr<RunStream> seat = emptiest ? emptiest->Board() : nullptr;
  if (seat == nullptr) return streams_.Take(call);
  return StreamPool::Lease(std::move(seat));
}

std::shared_ptr<Carrier> Bundler::Emptiest(std::vector<std::shared_ptr<Carrier>>& held) {
  const absl::Time now = absl::Now();
  std::shared_ptr<Carrier> emptiest;
  held.reserve(open_.size());
  std::erase_if(open_, [&](const Open& open) {
    const std::shared_ptr<Carrier>& carrier = held.emplace_back(open.carrier.lock());
    if (carrier == nullptr || carrier->closed() || now >= open.until) return true;
    if (emptiest == nullptr || carrier->riders() < emptiest->riders()) emptiest = carrier;
    return false;
  });
  return emptiest;
}

absl::StatusOr<StreamPool::Lease> Bundler::StartCarrier(CallContext& call) {
  absl::StatusOr<StreamPool::Lease> lease = streams_.Take(call);
  std::unique_lock lock(mutex_);
  starting_ = false;
  WARPLINE_RETURN_IF_ERROR(lease.status());
  auto carrier = std::make_shared<Carrier>(*std::move(lease), liveness_);
  StreamPool::Lease seat(carrier->Board());
  open_.push_back({carrier, absl::Now() + kBoardingTime});
  lock.unlock();
  drivers_.Post([carrier = std::move(carrier)] { carrier->Drive(); });
  return seat;
}

}  // namespace warpline::client
