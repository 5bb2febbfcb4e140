// Memory that callers on this machine share with the server.
#ifndef WARPLINE_SERVER_SHARED_REGIONS_H_
#define WARPLINE_SERVER_SHARED_REGIONS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"
#include "server/base/mutex.h"
#include "server/engine/budget.h"

namespace warpline::server {

// Bytes of a region, which stays mapped and pinned while `start` has an owner. The caller can
// change them at any time, so what is checked, hashed or used as an index must be copied first.
struct SharedRange {
  std::shared_ptr<std::byte> start;
  int64_t size = 0;
};

// Every caller's regions. A caller is known by its secret key, and numbers its own regions, so it
// has no way to name another's. Find and the counts are thread-safe; the rest is for one thread.
class Regions {
 public:
  // A smaller region counts as this much, so that the limit on bytes also limits their number.
  static constexpr int64_t kLeastBytes = int64_t{1} << 20;

  Regions(Backend& backend, int64_t max_bytes);
  ~Regions();

  // Maps and pins the memfd `descriptor`, which stays the caller's to close.
  absl::Status Add(const std::string& key, uint64_t number, int descriptor);

  // Later requests cannot find these. FreeUnused frees them once no request uses them.
  absl::Status Remove(const std::string& key, uint64_t number);
  void RemoveAll(const std::string& key);

  // Returns whether some removed regions are still in use. Unpinning can take milliseconds, which
  // is why the last request to use a region does not do it.
  bool FreeUnused();

  absl::StatusOr<SharedRange> Find(const std::string& key, uint64_t number, int64_t offset,
                                   int64_t length) const;

  // These two include removed regions that are not yet freed.
  int64_t bytes() const { return budget_.used(); }
  int64_t count() const;

  int64_t most_for_one_caller() const { return budget_.largest(); }

 private:
  struct Region;
  using Name = std::pair<std::string, uint64_t>;  // A key and a number.

  Backend& backend_;
  Budget budget_;
  mutable Mutex mutex_;
  std::map<Name, std::shared_ptr<Region>> regions_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Region>> removed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_SHARED_REGIONS_H_
