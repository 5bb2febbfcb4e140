#include "client/runtime/async_calls.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace warpline::client {

AsyncCalls::~AsyncCalls() {
  std::vector<std::shared_ptr<CallContext>> calls;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  for (const Entry& entry : waiting_) calls.push_back(entry.call);
  std::vector<std::shared_ptr<Shortcut>> shortcuts;
  for (const Entry& entry : running_) {
    calls.push_back(entry.call);
    if (entry.shortcut != nullptr) shortcuts.push_back(entry.shortcut);
  }
  changed_.notify_all();
  lock.unlock();
  for (const auto& call : calls) call->Cancel();
  for (const auto& shortcut : shortcuts) shortcut->Abandon(/*late=*/false);
  if (sweeper_.joinable()) sweeper_.join();
  lock.lock();
  changed_.wait(lock, [&] { return running_.empty(); });
}

void AsyncCalls::Start(std::shared_ptr<CallContext> call, std::function<void()> body,
                       FindShortcut find) {
  Entries added;
  Entry& entry = added.emplace_back(std::move(call), std::move(body), std::move(find));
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
    const auto first = running_.begin();
    lock.unlock();
    return Launch(first);
  }
  waiting_.splice(waiting_.end(), added);
  SweepBy(entry.call->deadline());
}

void AsyncCalls::Launch(Entries::iterator entry) {
  const CallContext& call = *entry->call;
  const std::shared_ptr<Shortcut> shortcut =
      entry->find && call.status().ok() ? entry->find() : nullptr;
  if (shortcut == nullptr) return RunOnWorker(entry);
  std::unique_lock lock(mutex_);
  entry->shortcut = shortcut;
  SweepBy(call.deadline());
  const bool missed_its_end = stopping_ || !call.status().ok();
  lock.unlock();
  if (missed_its_end) shortcut->Abandon(/*late=*/false);
  shortcut->Start([this, entry](bool complete) { complete ? Finish(entry) : RunOnWorker(entry); });
}

void AsyncCalls::RunOnWorker(Entries::iterator entry) {
  // The lock keeps this object alive until Post returns, however soon the call is over.
  const std::lock_guard lock(mutex_);
  workers_.Post([this, entry] {
    entry->body();
    Finish(entry);
  });
}

void AsyncCalls::Finish(Entries::iterator entry) {
  // While the entry counts as running, the client is there for whatever these refer to.
  entry->watch.reset();
  entry->body = nullptr;
  entry->find = nullptr;
  Entries finished;
  std::unique_lock lock(mutex_);
  finished.splice(finished.end(), running_, entry);
  if (stopping_) changed_.notify_all();
  if (waiting_.empty()) return;
  const auto next = waiting_.begin();
  running_.splice(running_.end(), waiting_, next);
  lock.unlock();
  Launch(next);
}

void AsyncCalls::SweepBy(absl::Time time) {
  if (!stopping_ && !sweeper_.joinable()) sweeper_ = std::thread([this] { Sweep(); });
  if (time >= next_sweep_) return;
  next_sweep_ = time;
  changed_.notify_all();
}

void AsyncCalls::Sweep() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (Now() < next_sweep_) {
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
    std::vector<std::pair<std::shared_ptr<Shortcut>, absl::Status>> ended;
    for (const Entry& entry : running_) {
      if (entry.shortcut == nullptr) continue;
      if (absl::Status status = entry.call->status(); !status.ok()) {
        ended.emplace_back(entry.shortcut, std::move(status));
      } else {
        next_sweep_ = std::min(next_sweep_, entry.call->deadline());
      }
    }
    lock.unlock();
    for (const auto& [shortcut, why] : ended) shortcut->Abandon(absl::IsDeadlineExceeded(why));
    for (; !over.empty(); over.pop_front()) over.front().body();
    lock.lock();
  }
}

}  // namespace warpline::client
