#ifndef WARPLINE_SERVER_STORE_WEIGHT_STORE_H_
#define WARPLINE_SERVER_STORE_WEIGHT_STORE_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/mutex.h"
#include "server/store/arena.h"
#include "warpline/dtype.h"

namespace warpline::server {

struct Matrix {
  DType dtype = DType::kF16;
  int64_t rows = 0;
  int64_t columns = 0;

  int64_t row_bytes() const { return columns * ElementBytes(dtype); }
  int64_t bytes() const { return rows * row_bytes(); }
  bool operator==(const Matrix&) const = default;
};

// A matrix with a copy on every device. Its memory is freed with the last handle, so a job that
// holds one outlasts a delete.
struct Weights : Matrix {
  std::vector<std::byte*> data;  // By device.
  bool one_off = false;          // Sent for one call, and never published.
};

struct StoredWeights {
  std::string id;
  std::vector<std::string> names;
  std::shared_ptr<const Weights> weights;
};

// Resident weights, in memory that was allocated at start. Thread-safe. Outlives its handles.
class WeightStore {
 public:
  // `memory` is `capacity` bytes on each device.
  WeightStore(std::vector<std::shared_ptr<std::byte>> memory, int64_t capacity);

  // Room for a matrix, holding whatever was there before. Nobody can find it until it is published.
  absl::StatusOr<std::shared_ptr<const Weights>> Reserve(const Matrix& matrix, Arena::End end);

  // Makes fully written weights findable, unless `id` already is. `name` may be empty.
  StoredWeights Publish(const std::string& id, std::shared_ptr<const Weights> weights,
                        const std::string& name);

  // Null when there are none.
  std::shared_ptr<const Weights> Find(const std::string& id_or_name) const;

  absl::Status Delete(const std::string& id);
  std::vector<StoredWeights> List() const;

  int64_t capacity() const { return capacity_; }
  int64_t used() const { return arena_.used(); }
  int64_t published_bytes() const { return published_bytes_; }

 private:
  const std::vector<std::shared_ptr<std::byte>> memory_;
  const int64_t capacity_;
  Arena arena_;
  mutable Mutex mutex_;
  std::map<std::string, StoredWeights> by_id_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::string> id_by_name_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int64_t> published_bytes_ = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_WEIGHT_STORE_H_
