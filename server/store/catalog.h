#ifndef WARPLINE_SERVER_STORE_CATALOG_H_
#define WARPLINE_SERVER_STORE_CATALOG_H_

#include <map>
#include <memory>
#include <string>

#include "server/base/mutex.h"
#include "server/engine/budget.h"
#include "server/store/temporary.h"
#include "server/store/weight_store.h"

namespace warpline::server {

// NOT_FOUND, for a request's `weights`.
absl::Status NoSuchWeights(const std::string& id_or_name);

// The store as callers see it: everything that a request can name as `weights`, and each
// connection's share of the room. Thread-safe.
class Catalog {
 public:
  explicit Catalog(WeightStore& store);

  WeightStore& store() { return store_; }

  // As WeightStore::Reserve, within the connection's share.
  absl::StatusOr<std::shared_ptr<Weights>> Reserve(const std::string& connection,
                                                   const WeightsShape& shape, Arena::End end);

  // It can be found for as long as the caller keeps it.
  absl::StatusOr<std::shared_ptr<Temporary>> CreateTemporary(const std::string& connection,
                                                             const Matrix& sent,
                                                             const WeightsShape& stored);
  absl::StatusOr<std::shared_ptr<Temporary>> FindTemporary(const std::string& id) const;

  // Resident weights by id or name, or a complete temporary.
  absl::StatusOr<std::shared_ptr<const Weights>> Use(const std::string& id_or_name) const;

 private:
  WeightStore& store_;
  Budget unpublished_;
  mutable Mutex mutex_;
  std::map<std::string, std::weak_ptr<Temporary>> temporaries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_CATALOG_H_
