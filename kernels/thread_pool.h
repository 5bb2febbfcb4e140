#ifndef WARPLINE_KERNELS_THREAD_POOL_H_
#define WARPLINE_KERNELS_THREAD_POOL_H_

#include <condition_variable>
#include <cstdint>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace warpline::kernels {

// The threads that CPU kernels share. Thread-safe: several lanes may run loops at once.
class ThreadPool {
 public:
  // `threads` counts the caller of ParallelFor, so 1 starts none.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Runs `body` for each index below `count`, on the caller and on idle workers, and waits.
  void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> body);

 private:
  struct Loop;

  void Work();
  void RunOne(Loop& loop, std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable finished_;
  std::list<Loop*> loops_;  // Those with indices left to hand out.
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_THREAD_POOL_H_
