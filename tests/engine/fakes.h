// A stream that runs nothing and can be held, and a job that records what it was asked to do.
#ifndef WARPLINE_TESTS_ENGINE_FAKES_H_
#define WARPLINE_TESTS_ENGINE_FAKES_H_

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "server/engine/job.h"

namespace warpline::server {

// Shared by the streams of a test.
class Valve {
 public:
  void Close() { Set(false, absl::OkStatus()); }
  // Launches end with `status` from now on.
  void Open(absl::Status status = absl::OkStatus()) { Set(true, std::move(status)); }

  void AwaitLaunches(int count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return launches_ >= count; });
  }

  absl::Status Pass() {
    std::unique_lock lock(mutex_);
    ++launches_;
    changed_.notify_all();
    changed_.wait(lock, [this] { return open_; });
    return status_;
  }

 private:
  void Set(bool open, absl::Status status) {
    const std::lock_guard lock(mutex_);
    open_ = open;
    status_ = std::move(status);
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool open_ = true;
  int launches_ = 0;
  absl::Status status_;
};

class FakeStream : public Stream {
 public:
  explicit FakeStream(Valve& valve) : valve_(valve) {}

  const Buffers& buffers() const override { return buffers_; }

  absl::StatusOr<Clock::duration> Run(absl::Span<const Command> /*commands*/) override {
    absl::Status status = valve_.Pass();
    if (!status.ok()) return status;
    return Clock::duration{};
  }

 private:
  Valve& valve_;
  Buffers buffers_;
};

class FakeJob : public Job {
 public:
  FakeJob(const BatchKey& key, int64_t rows, const RowCost& bytes,
          Priority priority = Priority::kBackground)
      : Job(key, rows, bytes, priority), visits(rows) {}

  std::vector<Command> Stage(Batch& /*batch*/, const Buffers& /*buffers*/) override { return {}; }

  void Collect(Batch& batch, const Buffers& /*buffers*/) override {
    for (Piece& piece : batch.pieces) {
      auto& job = static_cast<FakeJob&>(*piece.job);
      job.device = batch.device;
      for (int64_t row = piece.first; row < piece.first + piece.rows; ++row) {
        ++job.visits[row];
        if (row >= job.bad_from)
          piece.status.Update(absl::InvalidArgumentError(std::to_string(row)));
      }
    }
  }

  int64_t bad_from = INT64_MAX;  // Rows from this one on fail, with their number as the message.
  std::vector<int> visits;       // Plain, so that ThreadSanitizer checks the engine's ordering.
  std::atomic<int> device = -1;
};

inline std::shared_ptr<FakeJob> SmallJob(const void* weights = nullptr, int64_t rows = 1) {
  return std::make_shared<FakeJob>(BatchKey{"fake", weights}, rows, RowCost{.input = 8192},
                                   Priority::kInteractive);
}

// One row fills a launch.
inline std::shared_ptr<FakeJob> BulkJob(int64_t rows, const void* weights = nullptr) {
  return std::make_shared<FakeJob>(BatchKey{"fake", weights}, rows, RowCost{.input = kLaunchBytes},
                                   Priority::kInteractive);
}

}  // namespace warpline::server

#endif  // WARPLINE_TESTS_ENGINE_FAKES_H_
