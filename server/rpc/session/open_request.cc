#include "server/rpc/session/open_request.h"

#include <algorithm>
#include <utility>

namespace warpline::server {
namespace {

// A longer timeout, some 35 years, would overflow the clock. It means none.
constexpr uint64_t kLongestTimeoutUs = uint64_t{1} << 50;

v1::Timing ToMessage(const Timing& timing, Clock::duration total) {
  using Microseconds = std::chrono::duration<double, std::micro>;
  v1::Timing message;
  message.set_queue_us(Microseconds(timing.queue).count());
  message.set_copy_us(Microseconds(timing.copy).count());
  message.set_kernel_us(Microseconds(timing.kernel).count());
  message.set_total_us(Microseconds(total).count());
  message.set_launch_rows(timing.launch_rows);
  return message;
}

}  // namespace

OpenRequest::OpenRequest(const Request& request, const char* operation, Engine& engine, Call& call,
                         OnOver on_over)
    : engine_(engine),
      call_(call),
      on_over_(std::move(on_over)),
      tag_(request.message.tag()),
      bundled_(request.bundled),
      deadline_(call.info().deadline),
      outcome_{.operation = operation, .tag = request.label} {
  const v1::RunRequest& run = request.message;
  if (run.has_timeout_us() && run.timeout_us() < kLongestTimeoutUs) {
    deadline_ = std::min(deadline_, arrival_ + std::chrono::microseconds(run.timeout_us()));
  }
}

void OpenRequest::Add(Jobs jobs, const Call::Hold& hold) {
  for (auto& job : jobs) steps_.push_back({std::move(job), hold});
  last_progress_ = Clock::now();
}

void OpenRequest::Advance() {
  if (running_) return;
  if (!status().ok() || (steps_.empty() && !awaits_messages)) return End();
  if (steps_.empty()) return;
  running_ = true;
  engine_.Submit(
      steps_.front().job, deadline_,
      [this, call = call_.shared_from_this()](const absl::Status& status, const Timing& timing) {
        const auto done = [=, this] { OnJobDone(status, timing); };
        bundled_ ? call->PostToPoller(done) : call->Post(done);
      });
}

void OpenRequest::Fail(const absl::Status& error) {
  outcome_.status.Update(error);
  if (running_) engine_.Cancel(steps_.front().job, error);
  Advance();
}

void OpenRequest::OnJobDone(const absl::Status& status, const Timing& timing) {
  running_ = false;
  steps_.pop_front();
  last_progress_ = Clock::now();
  const Timing before = outcome_.timing.value_or(Timing{});
  outcome_.timing = {before.queue + timing.queue, before.copy + timing.copy,
                     before.kernel + timing.kernel, timing.launch_rows};
  outcome_.status.Update(status);
  Advance();
}

void OpenRequest::End() {
  // These two are copied because this object is gone before `on_over` returns.
  Outcome outcome = outcome_;
  const OnOver on_over = on_over_;
  outcome.total = Clock::now() - arrival_;
  absl::StatusOr<Reply> result =
      status().ok() ? finish(ToMessage(outcome.timing.value_or(Timing{}), outcome.total))
                    : status();
  outcome.status = result.status();
  Reply reply = result.ok() ? *std::move(result) : ErrorReply(result.status());
  reply.message.set_done(true);
  outcome.weights = reply.message.put().tensor().id();
  on_over(*this, std::move(reply), outcome);
}

}  // namespace warpline::server
