#ifndef WARPLINE_SERVER_STORE_TEMPORARY_H_
#define WARPLINE_SERVER_STORE_TEMPORARY_H_

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "server/base/clock.h"
#include "server/base/mutex.h"
#include "server/store/weights.h"

namespace warpline::server {

// Weights that are written in parts, from any stream, and never published. Thread-safe.
class Temporary {
 public:
  Temporary(const Matrix& sent, std::shared_ptr<const Weights> weights);

  const std::string& id() const { return weights_->id; }
  const Matrix& sent() const { return sent_; }
  const std::shared_ptr<const Weights>& weights() const { return weights_; }

  // Gives a range of sent bytes to one writer. EndWrite follows, once no lane can touch the range;
  // a range that was not written can be given out again.
  absl::Status BeginWrite(int64_t offset, int64_t bytes);
  void EndWrite(int64_t offset, int64_t bytes, bool written);

  int64_t missing_bytes() const;

  // When it was last written to, unless it is complete.
  std::optional<Clock::time_point> incomplete_since() const;

 private:
  const Matrix sent_;
  const std::shared_ptr<const Weights> weights_;
  mutable Mutex mutex_;
  std::map<int64_t, int64_t> writes_ ABSL_GUARDED_BY(mutex_);  // Start to end.
  int64_t written_ ABSL_GUARDED_BY(mutex_) = 0;
  Clock::time_point touched_ ABSL_GUARDED_BY(mutex_) = Clock::now();
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_TEMPORARY_H_
