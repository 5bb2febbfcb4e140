#include "client/shared/region_link.h"

#include <poll.h>
#include <sys/socket.h>

#include "warpline/v1/warpline.pb.h"

namespace warpline::client {
namespace {

// How long to do without after a failure, and the longest to wait for an answer. A paused server is
// then for gRPC's rules to judge, and a late answer still serves the next call.
constexpr absl::Duration kPatience = absl::Seconds(1);
// In the place of a number, for a question whose answer does not matter. Regions count from 1.
constexpr uint64_t kNoRegion = 0;

bool Readable(const Descriptor& socket, int wait_ms) {
  pollfd wait = {socket.get(), POLLIN};
  return poll(&wait, 1, wait_ms) > 0;
}

}  // namespace

std::optional<RegionLink::Epoch> RegionLink::Add(CallContext& call, const std::string& replica,
                                                 uint64_t number, int descriptor) {
  std::unique_lock lock(mutex_);
  const auto leads_elsewhere = [&] {
    return !replica.empty() && !replica_.empty() && replica != replica_;
  };
  if (const auto known = answers_.find(number);
      known != answers_.end() && known->second.added && !leads_elsewhere()) {
    return epoch_;
  }
  ReadAnswers();
  if ((socket_ == nullptr || leads_elsewhere()) && Now() >= last_try_ + kPatience) Connect();
  if (socket_ == nullptr || leads_elsewhere()) return std::nullopt;
  const auto [entry, is_new] = answers_.try_emplace(number);
  const Answer last = entry->second;
  if (is_new || (last.came && !last.added && Now() >= last.since + kPatience)) {
    entry->second = {.since = Now()};
    if (!Ask(number, descriptor)) return std::nullopt;
  }
  for (const Epoch epoch = epoch_; epoch == epoch_ && !leads_elsewhere(); ReadAnswers()) {
    const Answer& answer = answers_.at(number);
    if (answer.added) return epoch;
    if (answer.came || !call.status().ok() || Now() >= answer.since + kPatience) break;
    const std::shared_ptr<const Descriptor> socket = socket_;
    lock.unlock();
    Readable(*socket, /*wait_ms=*/1);  // Briefly, since another thread may read the answer.
    lock.lock();
  }
  return std::nullopt;
}

void RegionLink::Remove(uint64_t number) {
  const std::lock_guard lock(mutex_);
  ReadAnswers();
  if (answers_.erase(number) > 0) Ask(number, /*descriptor=*/-1);
}

bool RegionLink::Lost(Epoch epoch) {
  const std::lock_guard lock(mutex_);
  ReadAnswers();
  return epoch != epoch_;
}

void RegionLink::Connect() {
  Disconnect();
  last_try_ = Now();
  Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (connect(made.get(), reinterpret_cast<const sockaddr*>(&address_), sizeof(address_)) == 0) {
    socket_ = std::make_shared<const Descriptor>(std::move(made));
  }
}

void RegionLink::Disconnect() {
  socket_ = nullptr;
  ++epoch_;
  replica_.clear();
  asked_.clear();
  answers_.clear();
}

bool RegionLink::Ask(uint64_t number, int descriptor) {
  v1::RegionRequest request;
  request.set_key(key_);
  descriptor >= 0 ? request.set_add(number) : request.set_remove(number);
  asked_.push_back(descriptor >= 0 ? number : kNoRegion);
  if (SendPacket(socket_->get(), request.SerializeAsString(), descriptor)) return true;
  Disconnect();
  return false;
}

void RegionLink::ReadAnswers() {
  while (socket_ != nullptr && Readable(*socket_, /*wait_ms=*/0)) {
    const std::optional<Packet> packet = ReceivePacket(socket_->get());
    v1::RegionResponse response;
    if (!packet || asked_.empty() || !response.ParseFromString(packet->bytes)) {
      // A server that worked and then went may have a successor already.
      if (!replica_.empty()) last_try_ = absl::InfinitePast();
      return Disconnect();
    }
    replica_ = response.replica();
    if (const auto entry = answers_.find(asked_.front()); entry != answers_.end()) {
      entry->second.came = true;
      entry->second.added = !response.has_error();
    }
    asked_.pop_front();
  }
}

}  // namespace warpline::client
