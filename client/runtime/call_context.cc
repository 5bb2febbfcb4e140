#include "client/runtime/call_context.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace warpline::client {

CallContext::Watch::Watch(CallContext& call, std::function<void()> wake) : call_(call) {
  const std::lock_guard lock(call_.mutex_);
  if (call_.cancelled_) wake();
  entry_ = call_.watchers_.insert(call_.watchers_.end(), std::move(wake));
}

CallContext::Watch::~Watch() {
  const std::lock_guard lock(call_.mutex_);
  call_.watchers_.erase(entry_);
}

CallContext::CallContext(const CallOptions& options)
    : deadline_(std::min(options.deadline, Now() + options.timeout)) {}

absl::Status CallContext::status() const {
  if (cancelled_) return absl::CancelledError("the call was cancelled");
  if (Now() >= deadline_) return absl::DeadlineExceededError("the call's deadline passed");
  return absl::OkStatus();
}

void CallContext::Cancel() {
  const std::lock_guard lock(mutex_);
  if (cancelled_.exchange(true)) return;
  for (const auto& wake : watchers_) wake();
  changed_.notify_all();
}

void CallContext::Sleep(absl::Duration duration) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, absl::ToChronoTime(std::min(deadline_, Now() + duration)),
                      [&] { return cancelled_.load(); });
}

absl::Cord CallContext::Borrow(const void* data, int64_t bytes) {
  {
    const std::lock_guard lock(borrow_mutex_);
    ++borrowed_;
  }
  return absl::MakeCordFromExternal(absl::string_view(static_cast<const char*>(data), bytes),
                                    [this] {
                                      const std::lock_guard lock(borrow_mutex_);
                                      if (--borrowed_ == 0) returned_.notify_all();
                                    });
}

void CallContext::AwaitBorrowed() {
  std::unique_lock lock(borrow_mutex_);
  returned_.wait(lock, [&] { return borrowed_ == 0; });
}

uint64_t RandomBits() {
  uint64_t bits = 0;
  if (getentropy(&bits, sizeof(bits)) != 0) std::abort();
  return bits;
}

}  // namespace warpline::client
