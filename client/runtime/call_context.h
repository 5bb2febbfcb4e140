#ifndef WARPLINE_CLIENT_RUNTIME_CALL_CONTEXT_H_
#define WARPLINE_CLIENT_RUNTIME_CALL_CONTEXT_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "warpline/client.h"

namespace warpline::client {

// Not absl::Now, which takes a global lock on some virtual machines.
inline absl::Time Now() { return absl::FromChrono(std::chrono::system_clock::now()); }

// What the threads that work for one call share: its deadline, its cancellation, and the count of
// references that gRPC holds to the caller's memory. Thread-safe.
class CallContext {
 public:
  // While it lives, Cancel runs `wake` under the call's lock. So do not make or destroy a Watch
  // while holding a lock that `wake` takes.
  class Watch {
   public:
    Watch(CallContext& call, std::function<void()> wake);
    Watch(const Watch&) = delete;
    ~Watch();

   private:
    CallContext& call_;
    std::list<std::function<void()>>::iterator entry_;
  };

  explicit CallContext(const CallOptions& options);

  absl::Time deadline() const { return deadline_; }

  // OK until the call is cancelled or its deadline passes. Takes no lock.
  absl::Status status() const;

  void Cancel();

  // Wakes early if the call ends.
  void Sleep(absl::Duration duration);

  // Refers to the caller's memory without copying it.
  absl::Cord Borrow(const void* data, int64_t bytes);

  // Waits until nothing refers to borrowed memory. gRPC may outlast a cancelled write in that.
  void AwaitBorrowed();

 private:
  const absl::Time deadline_;
  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::function<void()>> watchers_;

  // Apart from mutex_, because a watcher's cancellation can make gRPC release memory on the spot.
  std::mutex borrow_mutex_;
  std::condition_variable returned_;
  int64_t borrowed_ = 0;
};

// 64 bits from the operating system, so that forked processes do not repeat one another.
uint64_t RandomBits();

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_RUNTIME_CALL_CONTEXT_H_
