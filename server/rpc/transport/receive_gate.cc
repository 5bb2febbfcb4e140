#include "server/rpc/transport/receive_gate.h"

#include <algorithm>
#include <utility>

namespace warpline::server {

ReceiveGate::ReceiveGate(int64_t slots) : share_(std::max<int64_t>(1, slots / 4)), free_(slots) {}

ReceiveGate::Ticket ReceiveGate::Enter(const std::string& connection,
                                       std::function<void()> granted) {
  uint64_t number = 0;
  {
    const Lock lock(mutex_);
    number = ++last_number_;
    waiting_[number] = {connection, std::move(granted)};
  }
  Grant();
  return {this, [this, number, connection](const void*) { Leave(number, connection); }};
}

void ReceiveGate::Leave(uint64_t number, const std::string& connection) {
  {
    const Lock lock(mutex_);
    if (waiting_.erase(number) > 0) return;
    ++free_;
    if (--held_[connection] == 0) held_.erase(connection);
  }
  Grant();
}

void ReceiveGate::Grant() {
  std::vector<std::function<void()>> calls;
  {
    const Lock lock(mutex_);
    for (auto it = waiting_.begin(); it != waiting_.end() && free_ > 0;) {
      int64_t& held = held_[it->second.connection];
      if (held == share_) {
        ++it;
        continue;
      }
      ++held;
      --free_;
      calls.push_back(std::move(it->second.granted));
      it = waiting_.erase(it);
    }
  }
  for (const auto& call : calls) call();
}

}  // namespace warpline::server
