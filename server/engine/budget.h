#ifndef WARPLINE_SERVER_ENGINE_BUDGET_H_
#define WARPLINE_SERVER_ENGINE_BUDGET_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/base/claim.h"
#include "server/base/mutex.h"

namespace warpline::server {

// A limited quantity that connections share. A connection may take more only if it then holds no
// more than is left free. So of 1,000 bytes, one connection can hold 500, a second 250 beside it,
// and a newcomer always finds room. Thread-safe.
class Budget {
 public:
  // An amount that was taken. Must not outlive the budget.
  using Lease = Claim<Budget>;

  // `flag` and `unit` word the refusals: "--max-streams", "streams".
  Budget(int64_t total, std::string flag, std::string unit);

  // RESOURCE_EXHAUSTED when there is no room, retryable if there ever could be.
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
