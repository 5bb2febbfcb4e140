#include "client/cli/load.h"

#include <sys/prctl.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

using Seconds = std::chrono::duration<double>;

class Load {
 public:
  explicit Load(const BenchFlags& flags) : flags_(flags) {}

  absl::StatusOr<LoadResult> Run(const std::vector<Caller>& callers) {
    std::barrier warm(callers.size(), [this]() noexcept { start_ = Clock::now(); });
    {
      std::vector<std::jthread> threads;
      threads.reserve(callers.size());
      for (const Caller& call : callers) {
        threads.emplace_back([&] {
          WarmUp(call);
          warm.arrive_and_wait();
          if (warm_up_status_.ok()) Drive(call);
        });
      }
    }
    return Conclude();
  }

  absl::StatusOr<LoadResult> Run(const std::vector<AsyncCaller>& callers) {
    Chain(callers, [this](const AsyncCaller& call) { WarmUp(call, 0); });
    start_ = Clock::now();
    if (warm_up_status_.ok()) Chain(callers, [this](const AsyncCaller& call) { Drive(call); });
    return Conclude();
  }

 private:
  using Clock = std::chrono::steady_clock;

  absl::StatusOr<LoadResult> Conclude() {
    WARPLINE_RETURN_IF_ERROR(warm_up_status_);
    result_.seconds = Now();
    std::ranges::sort(result_.latencies_us);
    if (flags_.rate > 0) {
      const int64_t due = flags_.count > 0 ? flags_.count : std::ceil(flags_.seconds * flags_.rate);
      result_.unsent = std::max<int64_t>(due - result_.errors - result_.latencies_us.size(), 0);
      // The last call also has its share of the schedule.
      result_.seconds = std::max(result_.seconds, due / flags_.rate);
    }
    return std::move(result_);
  }

  double Now() const { return Seconds(Clock::now() - start_).count(); }

  bool Over(int64_t index, double time) const {
    return flags_.count > 0 ? index >= flags_.count : time >= flags_.seconds;
  }

  void WarmUp(const Caller& call) {
    absl::Status status;
    for (int i = 0; i < flags_.warmup && status.ok(); ++i) status = call(i).status();
    const std::scoped_lock lock(mutex_);
    warm_up_status_.Update(status);
  }

  void Drive(const Caller& call) {
    prctl(PR_SET_TIMERSLACK, 1);  // By default a sleep runs 50 us over, which would count.
    while (true) {
      const int64_t index = next_++;
      const double now = Now();
      const double due = flags_.rate > 0 ? index / flags_.rate : now;
      if (Over(index, std::max(now, due))) return;
      if (due > now) std::this_thread::sleep_for(Seconds(due - now));
      const double sent = Now();
      const absl::StatusOr<Timing> timing = call(index);
      Record(timing, 1e6 * (Now() - due), 1e6 * (sent - due));
    }
  }

  // Begins a chain of calls for each caller, and waits until all have ended.
  void Chain(const std::vector<AsyncCaller>& callers, const auto& begin) {
    chains_ = callers.size();
    for (const AsyncCaller& call : callers) begin(call);
    std::unique_lock lock(mutex_);
    chain_ended_.wait(lock, [this] { return chains_ == 0; });
  }

  void EndChain(const absl::Status& warm_up = {}) {
    const std::scoped_lock lock(mutex_);
    warm_up_status_.Update(warm_up);
    if (--chains_ == 0) chain_ended_.notify_one();
  }

  void WarmUp(const AsyncCaller& call, int made) {
    if (made == flags_.warmup) return EndChain();
    call(made, [this, &call, made](const absl::StatusOr<Timing>& timing) {
      timing.ok() ? WarmUp(call, made + 1) : EndChain(timing.status());
    });
  }

  void Drive(const AsyncCaller& call) {
    const int64_t index = next_++;
    const double sent = Now();
    if (Over(index, sent)) return EndChain();
    call(index, [this, &call, sent](const absl::StatusOr<Timing>& timing) {
      Record(timing, 1e6 * (Now() - sent), 0);
      Drive(call);
    });
  }

  void Record(const absl::StatusOr<Timing>& timing, double latency_us, double late_us) {
    const std::scoped_lock lock(mutex_);
    if (!timing.ok()) {
      ++result_.errors;
      result_.first_error.Update(timing.status());
      return;
    }
    result_.latencies_us.push_back(latency_us);
    result_.late_us += late_us;
    result_.sums.wire_us += timing->wire_us;
    result_.sums.queue_us += timing->queue_us;
    result_.sums.copy_us += timing->copy_us;
    result_.sums.kernel_us += timing->kernel_us;
    result_.sums.launch_rows += timing->launch_rows;
    result_.sums.pieces += timing->pieces;
  }

  const BenchFlags& flags_;
  Clock::time_point start_;
  std::atomic<int64_t> next_ = 0;
  std::condition_variable chain_ended_;
  std::mutex mutex_;  // Guards the three below while callers may write them.
  size_t chains_ = 0;
  absl::Status warm_up_status_;
  LoadResult result_;
};

}  // namespace

double LoadResult::Percentile(double fraction) const {
  return latencies_us[std::max<size_t>(std::ceil(fraction * latencies_us.size()), 1) - 1];
}

absl::StatusOr<LoadResult> RunLoad(const BenchFlags& flags, const std::vector<Caller>& callers) {
  return Load(flags).Run(callers);
}

absl::StatusOr<LoadResult> RunLoad(const BenchFlags& flags,
                                   const std::vector<AsyncCaller>& callers) {
  return Load(flags).Run(callers);
}

}  // namespace warpline::cli
