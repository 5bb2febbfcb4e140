#include "client/runtime/workers.h"

#include <memory>
#include <utility>

namespace warpline::client {

Workers::~Workers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::Post(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    if (tasks_.size() > idle_ && threads_.size() < max_threads_ && !stopping_) {
      threads_.emplace_back([this] { Work(); });
    }
  }
  posted_.notify_one();
}

void Workers::Share(absl::FunctionRef<void()> own, int helpers, absl::FunctionRef<void()> help) {
  if (helpers <= 0) return own();
  struct Team {
    std::mutex mutex;
    std::condition_variable left;
    int working = 0;
    bool closed = false;
  };
  const auto team = std::make_shared<Team>();
  for (int i = 0; i < helpers; ++i) {
    Post([team, help] {
      std::unique_lock lock(team->mutex);
      if (team->closed) return;
      ++team->working;
      lock.unlock();
      help();
      lock.lock();
      if (--team->working == 0) team->left.notify_one();
    });
  }
  own();
  std::unique_lock lock(team->mutex);
  team->closed = true;
  team->left.wait(lock, [&] { return team->working == 0; });
}

void Workers::Work() {
  for (;;) {
    std::unique_lock lock(mutex_);
    ++idle_;
    posted_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
    --idle_;
    if (tasks_.empty()) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace warpline::client
