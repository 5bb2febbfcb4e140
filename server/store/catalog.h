#ifndef WARPLINE_SERVER_STORE_CATALOG_H_
#define WARPLINE_SERVER_STORE_CATALOG_H_

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "server/backend/backend.h"
#include "server/base/mutex.h"
#include "server/engine/budget.h"
#include "server/store/weight_store.h"

namespace warpline::server {

// Room in the store that counts against the connection which asked for it.
struct Room {
  std::shared_ptr<const Weights> weights;
  Budget::Lease share;
};

// Weights that are written in parts, from any stream, and never published. Thread-safe.
class Temporary {
 public:
  Temporary(std::string id, const Matrix& sent, Room room);

  const std::string& id() const { return id_; }
  const Matrix& sent() const { return sent_; }
  const std::shared_ptr<const Weights>& weights() const { return room_.weights; }

  // Gives a range of sent bytes to one writer. Settle follows, once no lane can touch the range;
  // a range that was not written can be claimed again.
  absl::Status Claim(int64_t offset, int64_t bytes);
  void Settle(int64_t offset, int64_t bytes, bool written);

  int64_t missing_bytes() const;

  // When it was last written to, unless it is complete.
  std::optional<Clock::time_point> incomplete_since() const;

 private:
  const std::string id_;
  const Matrix sent_;
  const Room room_;
  mutable Mutex mutex_;
  std::map<int64_t, int64_t> claims_ ABSL_GUARDED_BY(mutex_);  // Start to end.
  int64_t written_ ABSL_GUARDED_BY(mutex_) = 0;
  Clock::time_point touched_ ABSL_GUARDED_BY(mutex_) = Clock::now();
};

// Everything that a request can name as `weights`. Thread-safe.
class Catalog {
 public:
  explicit Catalog(WeightStore& store);

  WeightStore& store() { return store_; }

  absl::StatusOr<Room> Reserve(const std::string& connection, const Matrix& matrix, Arena::End end);

  // It can be found for as long as the caller keeps it.
  absl::StatusOr<std::shared_ptr<Temporary>> CreateTemporary(const std::string& connection,
                                                             const Matrix& sent, DType stored);
  absl::StatusOr<std::shared_ptr<Temporary>> FindTemporary(const std::string& id) const;

  // Resident weights by id or name, or a complete temporary.
  absl::StatusOr<std::shared_ptr<const Weights>> Find(const std::string& id_or_name) const;

 private:
  WeightStore& store_;
  Budget unpublished_;
  mutable Mutex mutex_;
  std::map<std::string, std::weak_ptr<Temporary>> temporaries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_CATALOG_H_
