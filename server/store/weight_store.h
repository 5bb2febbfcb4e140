#ifndef WARPLINE_SERVER_STORE_WEIGHT_STORE_H_
#define WARPLINE_SERVER_STORE_WEIGHT_STORE_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/claim.h"
#include "server/base/clock.h"
#include "server/base/mutex.h"
#include "server/engine/job.h"
#include "server/store/arena.h"
#include "server/store/weights.h"

namespace warpline::server {

// What the store knows of some weights at one moment.
struct StoredWeights {
  std::shared_ptr<const Weights> weights;
  std::set<std::string> names;
  bool preloaded = false;
  Clock::time_point published;
};

// Letters, digits, '_', '-' and '.', and not mistakable for an id. Errors start with `field`.
absl::Status CheckName(absl::string_view field, const std::string& name);

// Resident weights, in memory that was allocated at start. Thread-safe. Outlives its handles.
//
// Weights are *lasting* while they have a name, or were uploaded without one and not deleted. They
// can be found while they are lasting or held.
class WeightStore {
 public:
  // These two keep a list of everything under gRPC's default 4 MiB, and bound the metrics' labels.
  static constexpr int64_t kMaxTensors = 32768;
  static constexpr int64_t kMaxNames = 1024;

  using Hold = Claim<WeightStore>;

  struct Held {
    StoredWeights stored;
    Hold hold;
  };

  struct Naming {
    std::string name;        // May be empty.
    bool preloaded = false;  // The name then never moves, and its weights cannot be deleted.
  };

  // `memory` is `capacity` bytes on each device.
  WeightStore(StoreMemory memory, int64_t capacity);

  // Room for weights, holding whatever was there before. Nobody can find them until they are
  // published.
  absl::StatusOr<std::shared_ptr<Weights>> Reserve(const WeightsShape& shape, Arena::End end);

  // Room that nothing else wants at present, or null. Reserve may take it back.
  std::unique_ptr<Arena::Range> ReserveSpare(int64_t bytes) { return arena_.AllocateSpare(bytes); }

  // What must run before any job uses room from those two. Usually nothing.
  Jobs JobsToPlace(const Arena::Range& range);

  // Whether Publish could give weights this name now.
  absl::Status CheckNaming(const Naming& naming) const;

  // Makes the weights with this id lasting, and moves the name to them. Unless the id is already
  // there, `written` becomes those weights, and its error is returned if it has one.
  absl::StatusOr<StoredWeights> Publish(const std::string& id,
                                        const absl::StatusOr<std::shared_ptr<Weights>>& written,
                                        const Naming& naming);

  // Null or unset when there are none.
  std::shared_ptr<const Weights> Find(const std::string& id_or_name) const;
  std::optional<Held> TakeHold(const std::string& id_or_name);

  // An id removes the weights with all their names. A name removes that name.
  absl::Status Delete(const std::string& id_or_name);

  // The lasting weights, by id.
  std::vector<StoredWeights> List() const;
  bool HoldsAny(const WeightsShape& like) const;
  std::map<std::string, std::string> IdsByName() const;

  int64_t capacity() const { return capacity_; }
  int64_t used() const { return arena_.used(); }
  int64_t spare() const { return arena_.spare(); }
  int64_t lasting_bytes() const { return lasting_bytes_; }

 private:
  struct Entry : StoredWeights {
    bool put_without_name = false;
    int64_t holds = 0;
    bool counted = false;  // In `lasting_bytes_`.

    bool lasting() const { return put_without_name || !names.empty(); }
  };
  struct Named {
    std::string id;
    bool preloaded = false;
  };

  const std::string& IdOf(const std::string& id_or_name) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckNamingLocked(const Naming& naming) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RemoveName(const std::string& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // After any change to an entry. It may erase it.
  void Recount(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const StoreMemory memory_;
  const int64_t capacity_;
  Arena arena_;
  mutable Mutex mutex_;
  std::map<std::string, Entry> by_id_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Named> by_name_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int64_t> lasting_bytes_ = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_WEIGHT_STORE_H_
