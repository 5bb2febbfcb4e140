#include "server/engine/budget.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "server/base/errors.h"

namespace warpline::server {

Budget::Budget(int64_t total, std::string flag, std::string unit)
    : total_(total), flag_(std::move(flag)), unit_(std::move(unit)) {}

absl::StatusOr<Budget::Lease> Budget::Take(const std::string& connection, int64_t amount,
                                           int64_t withheld) {
  const int64_t shared = total_ - withheld;
  if (amount > shared / 2) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the request needs ", amount, " ", unit_, ", but one request may have ", shared / 2,
        ", which is half of ", withheld > 0 ? "what is left of " : "", flag_));
  }
  const Lock lock(mutex_);
  const auto it = held_.find(connection);
  const int64_t held = it == held_.end() ? 0 : it->second;
  if (held + amount > shared - used_ - amount) {
    return Retryable(absl::ResourceExhaustedError(absl::StrCat(
        "no room under ", flag_, " (", total_, "): ", used_, " ", unit_, " are in use, ", held,
        " of them by this connection, and ", amount, " more would leave others too little")));
  }
  used_ += amount;
  held_[connection] += amount;
  return Lease([this, connection, amount] { Return(connection, amount); });
}

int64_t Budget::used() const {
  const Lock lock(mutex_);
  return used_;
}

void Budget::Return(const std::string& connection, int64_t amount) {
  const Lock lock(mutex_);
  used_ -= amount;
  held_[connection] -= amount;
  if (held_[connection] == 0) held_.erase(connection);
}

}  // namespace warpline::server
