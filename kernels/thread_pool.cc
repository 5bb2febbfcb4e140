#include "kernels/thread_pool.h"

namespace warpline::kernels {

struct ThreadPool::Loop {
  absl::FunctionRef<void(int64_t)> body;
  int64_t count;
  int64_t started = 0;
  int64_t finished = 0;
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> body) {
  if (count <= 1) {
    if (count == 1) body(0);
    return;
  }
  Loop loop{body, count};
  std::unique_lock lock(mutex_);
  loops_.push_back(&loop);
  work_.notify_all();
  while (loop.started < count) RunOne(loop, lock);
  finished_.wait(lock, [&] { return loop.finished == count; });
}

void ThreadPool::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [this] { return stopping_ || !loops_.empty(); });
    if (stopping_) return;
    RunOne(*loops_.front(), lock);
  }
}

void ThreadPool::RunOne(Loop& loop, std::unique_lock<std::mutex>& lock) {
  const int64_t index = loop.started++;
  if (loop.started == loop.count) loops_.remove(&loop);
  lock.unlock();
  loop.body(index);
  lock.lock();
  if (++loop.finished == loop.count) finished_.notify_all();
}

}  // namespace warpline::kernels
