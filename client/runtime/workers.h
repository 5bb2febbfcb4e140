#ifndef WARPLINE_CLIENT_RUNTIME_WORKERS_H_
#define WARPLINE_CLIENT_RUNTIME_WORKERS_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace warpline::client {

// Threads for tasks that wait on the network. They start as they are needed. Thread-safe.
class Workers {
 public:
  explicit Workers(int max_threads) : max_threads_(max_threads) {}
  // Finishes the posted tasks.
  ~Workers();

  // Tasks start in order.
  void Post(std::function<void()> task);

  // Runs `own` here and `help` on up to `helpers` other threads, and waits for them. A helper that
  // has not started when `own` returns is not run, so `own` must be able to do all of the work.
  void Share(absl::FunctionRef<void()> own, int helpers, absl::FunctionRef<void()> help);

 private:
  void Work();

  const size_t max_threads_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
  size_t idle_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_RUNTIME_WORKERS_H_
