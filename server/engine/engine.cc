#include "server/engine/engine.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "server/base/errors.h"

namespace warpline::server {
namespace {

constexpr std::chrono::milliseconds kLongestWatch(100);
constexpr std::chrono::milliseconds kShortestWatch(1);

thread_local int gatherings = 0;

absl::Status Expired() {
  return absl::DeadlineExceededError("the deadline passed while the request waited for a lane");
}

bool ServesRows(const Command& command) {
  return IsKernel(command) && !std::holds_alternative<kernels::BuildScreenArgs>(command);
}

absl::StatusOr<Clock::duration> Launch(Stream& stream, Batch& batch, const EngineOptions& options) {
  if (batch.rows == 0) return Clock::duration{};
  Job& first = *batch.pieces.front().job;
  stream.Mark("gather");
  const std::vector<Command> commands = first.Stage(batch, stream.buffers());
  if (std::ranges::any_of(commands, ServesRows)) options.on_launch(batch.device, batch.rows);
  stream.Mark("launch");
  absl::StatusOr<Clock::duration> kernel_time = stream.Run(commands);
  stream.Mark("collect");
  if (kernel_time.ok()) first.Collect(batch, stream.buffers());
  return kernel_time;
}

}  // namespace

struct Engine::Lane {
  int device = 0;
  std::unique_ptr<Stream> stream;
  std::thread thread;
  std::condition_variable wake;
  std::atomic<bool> has_batch = false;
  // The rest changes under the engine's lock. The lane may use `batch` without it while
  // `has_batch` is set; others then read only which jobs are in it.
  Batch batch;
  Clock::time_point started;
};

// Callbacks gathered under the lock. Declared before the Lock, it runs them after its release.
class Engine::Completions {
 public:
  ~Completions() {
    for (const auto& call : calls_) call();
  }

  void Add(std::function<void()> call) { calls_.push_back(std::move(call)); }

  void Finish(const std::shared_ptr<Job>& job) {
    if (job->done_ == nullptr) return;
    Add([job, done = std::exchange(job->done_, nullptr), status = job->status_,
         timing = job->timing_] { done(status, timing); });
  }

 private:
  std::vector<std::function<void()>> calls_;
};

Engine::Gathering::Gathering(Engine& engine) : engine_(engine) { ++gatherings; }

Engine::Gathering::~Gathering() {
  --gatherings;
  Completions completions;
  const Lock lock(engine_.mutex_);
  engine_.Dispatch(completions);
}

Engine::Engine(std::vector<std::vector<std::unique_ptr<Stream>>> streams, EngineOptions options)
    : options_(std::move(options)),
      queue_({static_cast<int>(streams.size()), static_cast<int>(streams.front().size()),
              options_.merge, options_.launch_work, options_.bulk_work}),
      busy_(streams.size()) {
  const Lock lock(mutex_);
  for (size_t device = 0; device < streams.size(); ++device) {
    for (std::unique_ptr<Stream>& stream : streams[device]) {
      Lane& lane = *lanes_.emplace_back(std::make_unique<Lane>());
      lane.device = static_cast<int>(device);
      lane.stream = std::move(stream);
      lane.thread = std::thread([this, &lane] { Work(lane); });
      idle_.push_back(&lane);
    }
  }
  watcher_ = std::thread([this] { Watch(); });
}

Engine::~Engine() {
  {
    Completions completions;
    const Lock lock(mutex_);
    stopping_ = true;
    failure_.Update(Stopping());
    for (const auto& job : queue_.RemoveIf([](const Job&) { return true; })) {
      Stop(job, failure_, completions);
    }
  }
  watch_.notify_one();
  watcher_.join();
  for (const auto& lane : lanes_) {
    lane->wake.notify_one();
    lane->thread.join();
  }
}

void Engine::Submit(std::shared_ptr<Job> job, Clock::time_point deadline, Job::Done done) {
  Completions completions;
  const Lock lock(mutex_);
  job->done_ = std::move(done);
  job->submitted_ = Clock::now();
  job->deadline_ = deadline;
  if (!failure_.ok()) return Stop(job, failure_, completions);
  const Job& submitted = *job;
  queue_.Push(std::move(job));
  if (gatherings == 0) Dispatch(completions);
  if (submitted.ticket_ != 0 && deadline < next_watch_) {
    next_watch_ = deadline;
    watch_.notify_one();
  }
}

void Engine::Cancel(const std::shared_ptr<Job>& job, absl::Status status) {
  Completions completions;
  const Lock lock(mutex_);
  Stop(job, std::move(status), completions);
  Dispatch(completions);  // Others may have been waiting for it.
}

EngineStats Engine::stats() const {
  const Lock lock(mutex_);
  EngineStats stats{queue_.jobs(), queue_.bytes()};
  for (const int lanes : busy_) stats.busy_lanes += lanes;
  return stats;
}

void Engine::Work(Lane& lane) {
  while (AwaitBatch(lane)) {
    const absl::StatusOr<Clock::duration> kernel_time = Launch(*lane.stream, lane.batch, options_);
    const bool bulk = lane.batch.bulk;
    lane.stream->Mark("reply");
    {
      Batch finished;  // Outlives the lock, since it may hold the last reference to a payload.
      Settle(lane, finished, kernel_time);
    }
    lane.stream->Mark(nullptr);
    Completions completions;
    const Lock lock(mutex_);
    if (bulk) queue_.ReleaseBulkLane(lane.device);
    idle_.push_back(&lane);
    spinner_ = &lane;
    Dispatch(completions);
  }
}

bool Engine::AwaitBatch(Lane& lane) {
  const Clock::time_point until = Clock::now() + options_.spin;
  while (!lane.has_batch && spinner_ == &lane && Clock::now() < until) std::this_thread::yield();
  if (lane.has_batch) return true;
  Lock lock(mutex_);
  while (!lane.has_batch && !stopping_) lane.wake.wait(lock);
  return lane.has_batch;
}

// The lane is not idle yet when this returns: it first runs the callbacks, and meanwhile another
// lane can start on the same weights.
void Engine::Settle(Lane& lane, Batch& batch, const absl::StatusOr<Clock::duration>& kernel_time) {
  Completions completions;
  const Lock lock(mutex_);
  absl::Status status = kernel_time.status();
  if (absl::IsUnavailable(status) || (lane.batch.exclusive && !status.ok())) {
    Fail(status, completions);
  }
  if (absl::IsResourceExhausted(status)) status = Retryable(status);
  batch = std::move(lane.batch);
  lane.has_batch = false;
  --busy_[lane.device];
  queue_.Release(batch);

  const Clock::duration kernel = kernel_time.value_or(Clock::duration{});
  const Clock::duration copy = Clock::now() - lane.started - kernel;
  for (Piece& piece : batch.pieces) {
    Job& job = *piece.job;
    --job.running_;
    job.timing_.kernel += kernel;
    job.timing_.copy += copy;
    job.timing_.launch_rows = std::max(job.timing_.launch_rows, batch.rows);
    piece.status.Update(status);
    // Ranges start in order, so keeping the lowest failure names the same row on every run.
    if (!piece.status.ok() && piece.first < job.failed_row_) {
      job.failed_row_ = piece.first;
      job.status_ = piece.status;
      queue_.Remove(job);
    }
    if (job.running_ == 0 && job.ticket_ == 0) completions.Finish(piece.job);
  }
  Dispatch(completions);
}

// Hands batches to idle lanes, on the least busy device first.
void Engine::Dispatch(Completions& completions) {
  if (queue_.jobs() == 0) return;
  const Clock::time_point now = Clock::now();
  std::vector<std::shared_ptr<Job>> expired;
  std::vector<bool> exhausted(busy_.size());
  while (queue_.jobs() > 0) {
    Lane* lane = nullptr;
    for (Lane* idle : idle_) {
      if (exhausted[idle->device]) continue;
      if (lane == nullptr || busy_[idle->device] <= busy_[lane->device]) lane = idle;
    }
    if (lane == nullptr) break;
    std::optional<Batch> batch = queue_.Pop(lane->device, now, expired);
    if (!batch) {
      exhausted[lane->device] = true;
      continue;
    }
    for (const Piece& piece : batch->pieces) {
      if (piece.first == 0) piece.job->timing_.queue = now - piece.job->submitted_;
      ++piece.job->running_;
    }
    std::erase(idle_, lane);
    ++busy_[lane->device];
    lane->batch = *std::move(batch);
    lane->started = now;
    lane->has_batch = true;
    lane->wake.notify_one();
  }
  for (const auto& job : expired) Stop(job, Expired(), completions);
}

void Engine::Stop(const std::shared_ptr<Job>& job, absl::Status status, Completions& completions) {
  job->status_.Update(std::move(status));
  queue_.Remove(*job);
  if (job->running_ == 0) completions.Finish(job);
}

void Engine::Fail(const absl::Status& status, Completions& completions) {
  if (!failure_.ok()) return;
  failure_ = Retryable(absl::UnavailableError(status.message()));
  completions.Add([this, status] { options_.on_fatal(status); });
  std::vector<std::shared_ptr<Job>> jobs = queue_.RemoveIf([](const Job&) { return true; });
  for (const auto& lane : lanes_) {
    if (!lane->has_batch) continue;
    for (const Piece& piece : lane->batch.pieces) jobs.push_back(piece.job);
  }
  // Running ranges are not waited for: their lane may never come back.
  for (const auto& job : jobs) {
    job->status_ = failure_;
    completions.Finish(job);
  }
}

// Ends what no lane would get to: jobs that expire in the queue, and launches that hang.
void Engine::Watch() {
  while (true) {
    Completions completions;
    Lock lock(mutex_);
    const Clock::time_point earliest = Clock::now() + kShortestWatch;
    while (!stopping_ && Clock::now() < std::max(next_watch_, earliest)) {
      watch_.wait_until(lock, Clock::time_point(std::max(next_watch_, earliest)));
    }
    if (stopping_) return;
    const Clock::time_point now = Clock::now();
    Clock::time_point next = now + kLongestWatch;
    const auto expired = queue_.RemoveIf([&](const Job& job) {
      if (job.deadline_ > now) next = std::min(next, job.deadline_);
      return job.deadline_ <= now;
    });
    next_watch_ = next;
    for (const auto& job : expired) Stop(job, Expired(), completions);
    if (!expired.empty()) Dispatch(completions);
    for (const auto& lane : lanes_) {
      if (lane->has_batch && now - lane->started > options_.lane_timeout) {
        Fail(absl::UnavailableError("a launch ran past --lane-timeout"), completions);
      }
    }
  }
}

}  // namespace warpline::server
