#include "client/runtime/async_calls.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/time/clock.h"

namespace warpline::client {

AsyncCalls::~AsyncCalls() {
  std::vector<std::shared_ptr<CallContext>> calls;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  for (const Entry& entry : waiting_) calls.push_back(entry.call);
  for (const Entry& entry : running_) calls.push_back(entry.call);
  changed_.notify_all();
  lock.unlock();
  for (const auto& call : calls) call->Cancel();
  if (sweeper_.joinable()) sweeper_.join();
  lock.lock();
  changed_.wait(lock, [&] { return running_.empty(); });
}

void AsyncCalls::Start(std::shared_ptr<CallContext> call, std::function<void()> body) {
  Entries added;
  Entry& entry = added.emplace_back(std::move(call), std::move(body));
  entry.watch.emplace(*entry.call, [this] {
    const std::lock_guard lock(mutex_);
    next_sweep_ = absl::InfinitePast();
    changed_.notify_all();
  });

  std::unique_lock lock(mutex_);
  if (stopping_) {
    // A callback started it while the client is being destroyed.
    lock.unlock();
    entry.call->Cancel();
    lock.lock();
  }
  if (running_.size() < max_running_) {
    running_.splice(running_.begin(), added);
    workers_.Post([this, first = running_.begin()] { Run(first); });
    return;
  }
  waiting_.splice(waiting_.end(), added);
  if (!stopping_ && !sweeper_.joinable()) sweeper_ = std::thread([this] { Sweep(); });
  if (entry.call->deadline() < next_sweep_) {
    next_sweep_ = entry.call->deadline();
    changed_.notify_all();
  }
}

void AsyncCalls::Run(Entries::iterator entry) {
  for (;;) {
    entry->body();
    Entries finished;
    const std::lock_guard lock(mutex_);
    finished.splice(finished.end(), running_, entry);
    if (stopping_) changed_.notify_all();
    if (waiting_.empty()) return;
    entry = waiting_.begin();
    running_.splice(running_.end(), waiting_, entry);
  }
}

void AsyncCalls::Sweep() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (absl::Now() < next_sweep_) {
      changed_.wait_until(lock, absl::ToChronoTime(next_sweep_));
      continue;
    }
    Entries over;
    next_sweep_ = absl::InfiniteFuture();
    for (auto next = waiting_.begin(); next != waiting_.end();) {
      const auto entry = next++;
      if (entry->call->status().ok()) {
        next_sweep_ = std::min(next_sweep_, entry->call->deadline());
      } else {
        over.splice(over.end(), waiting_, entry);
      }
    }
    lock.unlock();
    for (; !over.empty(); over.pop_front()) over.front().body();
    lock.lock();
  }
}

}  // namespace warpline::client
