#ifndef WARPLINE_CLIENT_RUNTIME_ASYNC_CALLS_H_
#define WARPLINE_CLIENT_RUNTIME_ASYNC_CALLS_H_

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/time/time.h"
#include "client/runtime/call_context.h"
#include "client/runtime/workers.h"

namespace warpline::client {

// Runs a bounded number of calls at once, in order. A waiting call that is cancelled or expires
// does not wait for its turn to say so. Thread-safe.
class AsyncCalls {
 public:
  explicit AsyncCalls(int max_running) : max_running_(max_running), workers_(max_running) {}
  // Cancels every call and waits.
  ~AsyncCalls();

  // Runs `body` once, on another thread. It must return promptly if `call` is over.
  void Start(std::shared_ptr<CallContext> call, std::function<void()> body);

 private:
  struct Entry {
    std::shared_ptr<CallContext> call;
    std::function<void()> body;
    std::optional<CallContext::Watch> watch;
  };
  // Entries move between lists, and are destroyed outside the lock because of their watches.
  using Entries = std::list<Entry>;

  void Run(Entries::iterator entry);
  void Sweep();

  const size_t max_running_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Entries running_;
  Entries waiting_;
  absl::Time next_sweep_ = absl::InfiniteFuture();
  bool stopping_ = false;
  std::thread sweeper_;  // Starts when a call first has to wait.
  Workers workers_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_RUNTIME_ASYNC_CALLS_H_
