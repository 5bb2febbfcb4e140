#ifndef WARPLINE_SERVER_ENGINE_BUDGET_H_
#define WARPLINE_SERVER_ENGINE_BUDGET_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/base/mutex.h"

namespace warpline::server {

// A limited quantity that connections share. None may hold more than it leaves free: one gets at
// most a half, two a third each, and a newcomer always finds room. Thread-safe.
class Budget {
 public:
  // Gives its amount back when the last copy goes. Must not outlive the budget.
  using Lease = std::shared_ptr<const void>;

  // `flag` and `unit` word the refusals: "--max-streams", "streams".
  Budget(int64_t total, std::string flag, std::string unit);

  // RESOURCE_EXHAUSTED when there is no room, ending in "try again" if there ever could be.
  // `withheld` is a part of the total that is not there to be shared.
  absl::StatusOr<Lease> Take(const std::string& connection, int64_t amount, int64_t withheld = 0);

  // The most that one Take can get.
  int64_t largest() const { return total_ / 2; }
  int64_t used() const;

 private:
  void Return(const std::string& connection, int64_t amount);

  const int64_t total_;
  const std::string flag_;
  const std::string unit_;
  mutable Mutex mutex_;
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::string, int64_t> held_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_ENGINE_BUDGET_H_
