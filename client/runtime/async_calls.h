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

// One attempt at a call that needs no thread while it waits. Thread-safe.
class Shortcut {
 public:
  virtual ~Shortcut() = default;

  // Does not block. `over` runs once, on any thread, and is told whether the call is complete.
  virtual void Start(std::function<void(bool complete)> over) = 0;
  // Ends the attempt now, unless it is over. It may come before Start. `late` says that the reason
  // is the deadline.
  virtual void Abandon(bool late) = 0;
};

// Runs a bounded number of calls at once, in order. A call that is cancelled or expires does not
// wait for its turn, or for its shortcut, to say so. Thread-safe.
class AsyncCalls {
 public:
  explicit AsyncCalls(int max_running) : max_running_(max_running), workers_(max_running) {}
  // Cancels every call and waits.
  ~AsyncCalls();

  using FindShortcut = std::function<std::shared_ptr<Shortcut>()>;

  // Runs `body` once, on another thread, unless `find` gives a shortcut that completes the call.
  // `body` must return promptly if `call` is over. `find` may be null, and must not block.
  void Start(std::shared_ptr<CallContext> call, std::function<void()> body, FindShortcut find);

 private:
  struct Entry {
    std::shared_ptr<CallContext> call;
    std::function<void()> body;
    FindShortcut find;
    std::optional<CallContext::Watch> watch;
    std::shared_ptr<Shortcut> shortcut;  // Set under the lock.
  };
  // Entries move between lists, and are destroyed outside the lock because of their watches.
  using Entries = std::list<Entry>;

  // These three are for a running entry.
  void Launch(Entries::iterator entry);
  void RunOnWorker(Entries::iterator entry);
  void Finish(Entries::iterator entry);

  // Needs the lock. Has the sweeper look by then.
  void SweepBy(absl::Time time);
  void Sweep();

  const size_t max_running_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Entries running_;
  Entries waiting_;
  absl::Time next_sweep_ = absl::InfiniteFuture();
  bool stopping_ = false;
  std::thread sweeper_;  // Starts when a call first has no thread.
  Workers workers_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_RUNTIME_ASYNC_CALLS_H_
