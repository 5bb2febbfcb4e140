#ifndef WARPLINE_SERVER_ENGINE_ENGINE_H_
#define WARPLINE_SERVER_ENGINE_ENGINE_H_

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "server/base/mutex.h"
#include "server/engine/batch_queue.h"
#include "server/engine/job.h"

namespace warpline::server {

struct EngineOptions {
  bool merge = true;
  // The most multiply-adds in a launch, unless its first row alone has more.
  int64_t launch_work = INT64_MAX;
  // A job with more multiply-adds than this is bulk, however few its bytes.
  int64_t bulk_work = INT64_MAX;
  // How long the lane that worked last polls before it sleeps. Waking it takes longer than a small
  // launch does.
  Clock::duration spin{};
  // A launch that takes longer than this has hung.
  Clock::duration lane_timeout = std::chrono::minutes(1);
  // Called on a lane for each launch of kernels on callers' rows, with its device and rows.
  std::function<void(int, int64_t)> on_launch = [](int, int64_t) {};
  // Called once, when a device is lost or a lane hangs.
  std::function<void(const absl::Status&)> on_fatal = [](const absl::Status&) {};
};

struct EngineStats {
  int64_t queued_jobs = 0;
  int64_t queued_bytes = 0;
  int64_t busy_lanes = 0;
};

// Runs jobs on lanes: one thread for each stream. Thread-safe. It takes whatever it is given;
// callers bound the queue by reserving bytes first.
class Engine {
 public:
  // Jobs that this thread submits while one lives are only queued. They are offered to the lanes
  // when it goes, so that they can share a launch.
  class Gathering {
   public:
    explicit Gathering(Engine& engine);
    Gathering(const Gathering&) = delete;
    ~Gathering();

   private:
    Engine& engine_;
  };

  // `streams[d]` are the lanes of device d, as many for each device.
  Engine(std::vector<std::vector<std::unique_ptr<Stream>>> streams, EngineOptions options);

  // Fails waiting jobs, and waits for running launches.
  ~Engine();

  // Never blocks. `done` is called exactly once, with no lock held, on any thread, this one
  // included. Unless the engine has failed, no lane touches the job after that.
  void Submit(std::shared_ptr<Job> job, Clock::time_point deadline, Job::Done done);

  // Ends a submitted job with `status`, once any of its ranges that are running have finished.
  void Cancel(const std::shared_ptr<Job>& job, absl::Status status);

  EngineStats stats() const;

 private:
  struct Lane;
  class Completions;

  void Work(Lane& lane);
  bool AwaitBatch(Lane& lane);
  void Settle(Lane& lane, Batch& batch, const absl::StatusOr<Clock::duration>& kernel_time);
  void Watch();
  void Dispatch(Completions& completions) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Stop(const std::shared_ptr<Job>& job, absl::Status status, Completions& completions)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(const absl::Status& status, Completions& completions)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const EngineOptions options_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::atomic<const Lane*> spinner_ = nullptr;

  mutable Mutex mutex_;
  BatchQueue queue_ ABSL_GUARDED_BY(mutex_);
  std::vector<Lane*> idle_ ABSL_GUARDED_BY(mutex_);  // The one that worked last is at the back.
  std::vector<int> busy_ ABSL_GUARDED_BY(mutex_);    // Lanes with a batch, by device.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point next_watch_ ABSL_GUARDED_BY(mutex_);
  std::condition_variable watch_;
  std::thread watcher_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_ENGINE_ENGINE_H_
