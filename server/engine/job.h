#ifndef WARPLINE_SERVER_ENGINE_JOB_H_
#define WARPLINE_SERVER_ENGINE_JOB_H_

#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "server/backend/backend.h"

namespace warpline::server {

// The most input, and the most output, that a launch takes, unless its first row alone is larger.
// It keeps a launch short, and its share of a reply under gRPC's default limit of 4 MiB.
inline constexpr int64_t kLaunchBytes = (int64_t{4} << 20) - 1024;

// Jobs with equal keys are of one class, and can share a launch.
struct BatchKey {
  std::string_view operation;     // A literal.
  const void* weights = nullptr;  // What each launch reads in full, if anything.
  std::array<int64_t, 3> variant = {};
  std::optional<int> device;  // The only one that may run it.

  auto operator<=>(const BatchKey&) const = default;
};

// The most that one row needs: bytes of each of a lane's buffers, and multiply-adds.
struct RowCost {
  int64_t input = 0;
  int64_t output = 0;
  int64_t scratch = 0;
  int64_t work = 0;
};

enum class Priority {
  // An upload, or a range of a call that its client cut up. Nobody is waiting for this job alone.
  kBackground,
  // A whole call. While small ones are coming, bulk jobs get fewer lanes.
  kInteractive,
  // Runs next, with no other launch under way on any device. Its failure is fatal.
  kExclusive,
};

struct Timing {
  Clock::duration queue{};
  Clock::duration copy{};
  Clock::duration kernel{};
  int64_t launch_rows = 0;
};

class Job;

// A range of one job's rows in a launch.
struct Piece {
  std::shared_ptr<Job> job;
  int64_t first = 0;
  int64_t rows = 0;
  int64_t launch_row = 0;  // Where the range starts in the launch.
  absl::Status status;     // Set to fail this job alone.
};

struct Batch {
  std::vector<Piece> pieces;
  int64_t rows = 0;
  int device = 0;
  bool bulk = false;
  bool has_small_call = false;
  bool exclusive = false;
};

// Rows of one operation. Several lanes may work on different ranges of a job at once.
class Job {
 public:
  using Done = std::function<void(absl::Status, const Timing&)>;

  Job(const BatchKey& key, int64_t rows, const RowCost& row_cost,
      Priority priority = Priority::kBackground)
      : key_(key), rows_(rows), row_cost_(row_cost), priority_(priority) {}
  virtual ~Job() = default;

  int64_t rows() const { return rows_; }

  // A lane calls these two on the first job of a batch, for the whole batch. Stage fills the input
  // buffer and says what to run; once that has run, Collect takes the results out.
  virtual std::vector<Command> Stage(Batch& batch, const Buffers& buffers) = 0;
  virtual void Collect(Batch& batch, const Buffers& buffers) = 0;

 private:
  friend class BatchQueue;
  friend class Engine;

  const BatchKey key_;
  const int64_t rows_;
  const RowCost row_cost_;
  const Priority priority_;

  // The engine's lock guards the rest.
  Done done_;  // Null once called.
  Clock::time_point submitted_;
  Clock::time_point deadline_ = Clock::time_point::max();
  uint64_t ticket_ = 0;  // Its place in the queue; 0 when it is not waiting.
  int64_t next_row_ = 0;
  int running_ = 0;
  absl::Status status_;
  int64_t failed_row_ = INT64_MAX;
  Timing timing_;
};

using Jobs = std::vector<std::shared_ptr<Job>>;

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_ENGINE_JOB_H_
