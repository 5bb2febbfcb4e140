#include "server/rpc/transport/receive_gate.h"

#include <utility>
#include <vector>

namespace warpline::server {

ReceiveGate::ReceiveGate(int64_t slots) : slots_(slots), free_(slots) {}

ReceiveGate::Ticket ReceiveGate::Enter(const std::string& connection,
                                       std::function<void()> granted) {
  uint64_t number = 0;
  {
    const Lock lock(mutex_);
    number = ++last_number_;
    waiting_[number] = {connection, std::move(granted)};
  }
  Grant();
  return {number, Claim<ReceiveGate>([this, number, connection] { Leave(number, connection); })};
}

void ReceiveGate::NoteSmall(const Ticket& ticket) {
  {
    const Lock lock(mutex_);
    const auto found = waiting_.find(ticket.number);
    if (found == waiting_.end()) return;
    found->second.small = true;
  }
  Grant();
}

bool ReceiveGate::TryToGrant(uint64_t number, const Waiter& waiter) {
  if (free_ == 0 && !waiter.small) return false;
  // Whichever way this goes, the connection is reading afterwards.
  Reading& reading = reading_[waiter.connection];
  if (reading.slots == 0 ? free_ > 0 : reading.slots < slots_ / 4 && free_ > slots_ / 2) {
    ++reading.slots;
    --free_;
    return true;
  }
  if (!waiter.small || reading.small_call != 0) return false;
  reading.small_call = number;
  return true;
}

void ReceiveGate::Leave(uint64_t number, const std::string& connection) {
  {
    const Lock lock(mutex_);
    if (waiting_.erase(number) > 0) return;
    Reading& reading = reading_.at(connection);
    if (reading.small_call == number) {
      reading.small_call = 0;
    } else {
      --reading.slots;
      ++free_;
    }
    if (reading.slots == 0 && reading.small_call == 0) reading_.erase(connection);
  }
  Grant();
}

void ReceiveGate::Grant() {
  std::vector<std::function<void()>> calls;
  {
    const Lock lock(mutex_);
    for (auto it = waiting_.begin(); it != waiting_.end();) {
      if (!TryToGrant(it->first, it->second)) {
        ++it;
        continue;
      }
      calls.push_back(std::move(it->second.granted));
      it = waiting_.erase(it);
    }
  }
  for (const auto& call : calls) call();
}

}  // namespace warpline::server
