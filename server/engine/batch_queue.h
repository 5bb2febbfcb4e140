#ifndef WARPLINE_SERVER_ENGINE_BATCH_QUEUE_H_
#define WARPLINE_SERVER_ENGINE_BATCH_QUEUE_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/engine/job.h"

namespace warpline::server {

struct QueueOptions {
  int devices = 1;
  int lanes = 1;  // On each device.
  bool merge = true;
  int64_t launch_work = INT64_MAX;
  int64_t bulk_work = INT64_MAX;
};

// Jobs waiting for a lane, grouped by what can share a launch. Not thread-safe.
//
// The oldest job goes first, with three exceptions:
// - Bulk jobs leave one lane of each device to small ones, and most lanes while small calls are
//   coming.
// - Small jobs wait while the device is already reading their weights, to share the next pass.
// - Every job waits while an exclusive one is waiting or running.
class BatchQueue {
 public:
  // A job that moves more than this, or has more multiply-adds than `bulk_work`, is bulk.
  static constexpr int64_t kBulkBytes = int64_t{1} << 20;
  // How long after a small call the next is expected: longer than a model takes over a token.
  static constexpr std::chrono::milliseconds kSmallCallGap{100};

  explicit BatchQueue(const QueueOptions& options);

  void Push(std::shared_ptr<Job> job);

  // The next launch for a free lane of `device`. A job that has rows left goes to the back. Jobs
  // found past their deadline move to `expired`.
  std::optional<Batch> Pop(int device, Clock::time_point now,
                           std::vector<std::shared_ptr<Job>>& expired);

  // Says that a batch from Pop has run.
  void Release(const Batch& batch);

  // Says that the lane of a bulk batch is free. Sending a large reply keeps it long after Release.
  void ReleaseBulkLane(int device) { --bulk_running_[device]; }

  // Does nothing unless the job is waiting.
  void Remove(Job& job);
  std::vector<std::shared_ptr<Job>> RemoveIf(absl::FunctionRef<bool(const Job&)> unwanted);

  int64_t jobs() const { return jobs_; }
  int64_t bytes() const { return bytes_; }

 private:
  using GroupKey = std::pair<BatchKey, bool>;  // With whether the jobs are bulk.

  struct Group {
    std::map<uint64_t, std::shared_ptr<Job>> waiting;  // By ticket.
    int64_t bytes = 0;
    std::map<int, int> running;  // Launches, by device.
  };
  using Groups = std::map<GroupKey, Group>;

  GroupKey KeyOf(const Job& job) const;
  static int64_t BytesLeft(const Job& job);
  int BulkLanes(Clock::time_point now) const;
  bool MayRun(const GroupKey& key, const Group& group, int device, Clock::time_point now) const;
  Groups::iterator OldestRunnable(int device, Clock::time_point now);
  Batch Fill(Group& group, Clock::time_point now, std::vector<std::shared_ptr<Job>>& expired);
  std::shared_ptr<Job> Take(Group& group, Job& job);
  void EraseIfUnused(Groups::iterator group);

  const QueueOptions options_;
  Groups groups_;
  std::vector<int> bulk_running_;  // By device.
  int launches_running_ = 0;
  int small_calls_running_ = 0;  // Launches.
  int exclusive_jobs_ = 0;       // Waiting or running.
  Clock::time_point small_calls_expected_until_;
  uint64_t last_ticket_ = 0;
  int64_t jobs_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_ENGINE_BATCH_QUEUE_H_
