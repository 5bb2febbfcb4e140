#include "server/rpc/session/session.h"

#include <algorithm>
#include <utility>

#include "server/base/quote.h"
#include "server/ops/gemm.h"
#include "server/ops/sample.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using Flow = Protocol::Flow;
using Kind = v1::RunRequest::KindCase;

constexpr size_t kBrokenUploadsKept = 1024;

absl::Status Stopping() { return absl::UnavailableError("the server is stopping; try again"); }

Operation OperationOf(Kind kind) {
  if (kind == Kind::kSample) return Operation::kSample;
  if (kind == Kind::kGemm) return Operation::kGemm;
  if (kind == Kind::kPut) return Operation::kPut;
  return kind == Kind::KIND_NOT_SET ? Operation::kOther : Operation::kTemporary;
}

void AddTiming(const Timing& timing, Clock::duration total, v1::RunResponse& message) {
  if (!message.has_sample() && !message.has_gemm()) return;
  v1::Timing& out = message.has_sample() ? *message.mutable_sample()->mutable_timing()
                                         : *message.mutable_gemm()->mutable_timing();
  using Microseconds = std::chrono::duration<double, std::micro>;
  out.set_queue_us(Microseconds(timing.queue).count());
  out.set_copy_us(Microseconds(timing.copy).count());
  out.set_kernel_us(Microseconds(timing.kernel).count());
  out.set_total_us(Microseconds(total).count());
  out.set_launch_rows(timing.launch_rows);
}

}  // namespace

Session::Session(Services& services, Call& call, std::unique_ptr<Protocol> protocol)
    : services_(services), call_(call), protocol_(std::move(protocol)) {
  if (protocol_->flow() == Flow::kManyRequests) call_.Greet("warpline-replica", services_.replica);
  if (services_.draining) OnDrain();
}

void Session::OnMessage(const absl::Cord& message) {
  had_message_ = true;
  const absl::StatusOr<Request> request = protocol_->Translate(message);
  if (!request.ok()) return End(request.status());
  const v1::RunRequest& run = request->message;
  const auto wire_bytes = static_cast<int64_t>(message.size());
  const auto found = entries_.find(run.tag());
  if (found == entries_.end()) {
    const bool late_piece = run.has_put() && !run.put().has_header();
    const bool dropped =
        run.has_cancel() ||
        (late_piece && protocol_->flow() == Flow::kManyRequests &&
         (run.put().data().empty() || std::ranges::count(broken_uploads_, run.tag()) > 0));
    if (!dropped) Begin(*request, wire_bytes);
    return;
  }
  Entry& entry = found->second;
  if (run.has_cancel()) return Fail(entry, absl::CancelledError("the caller cancelled it"));
  if (!run.has_put() || entry.upload == nullptr) {
    return End(Invalid("tag: ", run.tag(), " belongs to a request that is not done"));
  }
  Fail(entry, run.put().has_header() ? Invalid("header: belongs in an upload's first message only")
                                     : AddPiece(entry, *request, wire_bytes));
}

void Session::OnEndOfInput() {
  if (Clock::now() >= call_.info().deadline) return;  // OnClosed follows, with the true cause.
  input_over_ = true;
  if (!had_message_ && protocol_->flow() != Flow::kManyRequests) {
    return End(Invalid("the call ended without a request message"));
  }
  ForEachEntry([this](Entry& entry) {
    if (!std::exchange(entry.awaits_pieces, false)) return;
    Fail(entry, entry.upload->CheckComplete());
  });
  FinishIfIdle();
}

void Session::OnClosed(bool cut_short) {
  // The caller's clock starts before ours, so its deadline looks to us like an early cancellation.
  const bool late = Clock::now() + std::chrono::milliseconds(5) >= call_.info().deadline;
  const absl::Status status = late ? absl::DeadlineExceededError("the call's deadline passed")
                                   : absl::CancelledError("the call ended");
  if (cut_short && !had_message_ && protocol_->flow() != Flow::kManyRequests) {
    end_status_ = {status.code(),
                   "the call ended before a request within --max-message-bytes came"};
  }
  if (!end_status_.ok()) services_.Record(call_.info(), {.status = end_status_});
  ForEachEntry([&](Entry& entry) { Fail(entry, status); });
  temporaries_.clear();
}

void Session::OnDrain() {
  // The store goes with the server, so there is no use in finishing an upload.
  if (protocol_->flow() == Flow::kOneUpload && entries_.empty()) return End(Stopping());
  ForEachEntry([this](Entry& entry) {
    if (entry.upload != nullptr) Fail(entry, Stopping());
  });
  FinishIfIdle();
}

void Session::OnTick(Clock::time_point now, bool reading) {
  if (!reading) reading_since_ = now;
  const auto silent_since = [&](Clock::time_point time) {
    return now - std::max(time, reading_since_) > services_.limits.stall_timeout;
  };
  const absl::Status stalled =
      absl::DeadlineExceededError("the upload's next piece did not come within --stall-timeout");
  if (protocol_->flow() == Flow::kOneUpload && !had_message_ && silent_since(reading_since_)) {
    End(stalled);
  }
  ForEachEntry([&](Entry& entry) {
    if (!entry.awaits_pieces || entry.running) return;
    if (now >= entry.deadline) {
      Fail(entry, absl::DeadlineExceededError("the deadline passed during the upload"));
    } else if (silent_since(entry.last_progress)) {
      Fail(entry, stalled);
    }
  });
  std::erase_if(temporaries_, [&](const auto& named) {
    return silent_since(named.second->incomplete_since().value_or(now));
  });
}

void Session::Begin(const Request& request, int64_t wire_bytes) {
  const v1::RunRequest& run = request.message;
  Entry& entry = entries_[run.tag()];
  entry.tag = run.tag();
  entry.outcome = {.operation = OperationOf(run.kind_case()), .tag = request.label};
  entry.deadline = call_.info().deadline;
  if (run.has_timeout_us() && run.timeout_us() < uint64_t{1} << 50) {
    entry.deadline =
        std::min(entry.deadline, entry.arrival + std::chrono::microseconds(run.timeout_us()));
  }
  // A refusal takes room in the window too, or a caller who never reads could pile them up.
  entry.hold = call_.Charge(kRequestOverheadBytes, nullptr);
  if (run.has_put()) std::erase(broken_uploads_, run.tag());

  absl::StatusOr<Work> work = Plan(entry, request, wire_bytes);
  if (!work.ok()) return Fail(entry, work.status());
  for (auto& job : work->jobs) entry.steps.push_back({std::move(job)});
  entry.finish = std::exchange(work->finish, nullptr);
  Advance(entry);
}

absl::StatusOr<Work> Session::Plan(Entry& entry, const Request& request, int64_t wire_bytes) {
  WARPLINE_RETURN_IF_ERROR(request.status);
  if (services_.draining && streams_input()) return Stopping();
  const auto admit = [&](int64_t bytes) {
    WARPLINE_ASSIGN_OR_RETURN(entry.hold, Admit(wire_bytes + bytes));
    return absl::OkStatus();
  };
  const auto emit = [this, tag = entry.tag, weak = call_.weak_from_this()](Reply reply) {
    const std::shared_ptr<Call> call = weak.lock();
    if (call == nullptr) return;
    call->Post([this, tag, reply = std::move(reply)]() mutable {
      const auto found = entries_.find(tag);
      if (found != entries_.end()) Answer(tag, std::move(reply), found->second.hold);
    });
  };
  const OpContext context{services_.catalog, call_.info().connection, request.attachments, admit,
                          emit};
  const v1::RunRequest& run = request.message;
  switch (run.kind_case()) {
    case Kind::kSample:
      return Sample(run.sample(), context);
    case Kind::kGemm:
      return Gemm(run.gemm(), context);
    case Kind::kCreateTemporary:
      return CreateTemporary(run.create_temporary());
    case Kind::kWriteTemporary:
      return WriteTemporary(run.write_temporary(), context);
    case Kind::kDropTemporary:
      return DropTemporary(run.drop_temporary());
    case Kind::kPut: {
      if (!run.put().has_header()) return Invalid("header: missing from an upload's first message");
      WARPLINE_ASSIGN_OR_RETURN(entry.upload, Upload::Begin(run.put().header(), context));
      WARPLINE_RETURN_IF_ERROR(AddPiece(entry, request, wire_bytes));
      return Work{.finish = [&upload = *entry.upload]() -> absl::StatusOr<Reply> {
        WARPLINE_ASSIGN_OR_RETURN(const StoredWeights stored, upload.Publish(""));
        Reply reply;
        Describe(stored, *reply.message.mutable_put()->mutable_tensor());
        return reply;
      }};
    }
    default:
      return Invalid("kind: missing; set sample, gemm, put or another kind of request");
  }
}

absl::StatusOr<Work> Session::CreateTemporary(const v1::TensorHeader& header) {
  WARPLINE_ASSIGN_OR_RETURN(const UploadShape shape, CheckHeader(header));
  WARPLINE_ASSIGN_OR_RETURN(
      const auto temporary,
      services_.catalog.CreateTemporary(call_.info().connection, shape.sent, shape.stored.dtype));
  temporaries_[temporary->id()] = temporary;
  Reply reply;
  Describe(temporary->id(), shape.stored, *reply.message.mutable_put()->mutable_tensor());
  return Work{.finish = [reply] { return reply; }};
}

absl::StatusOr<Work> Session::DropTemporary(const std::string& id) {
  if (temporaries_.erase(id) > 0) return Work{.finish = [] { return Reply{}; }};
  return absl::NotFoundError("drop_temporary: this stream holds no temporary " + Quote(id));
}

absl::Status Session::AddPiece(Entry& entry, const Request& request, int64_t wire_bytes) {
  WARPLINE_RETURN_IF_ERROR(entry.outcome.status);
  WARPLINE_ASSIGN_OR_RETURN(const Call::Hold hold, Admit(wire_bytes));
  WARPLINE_ASSIGN_OR_RETURN(
      auto jobs, entry.upload->Append(request.attachments.Get(request.message.put().data())));
  for (auto& job : jobs) entry.steps.push_back({std::move(job), hold});
  entry.awaits_pieces =
      protocol_->flow() == Flow::kOneUpload || !entry.upload->CheckComplete().ok();
  entry.last_progress = Clock::now();
  return absl::OkStatus();
}

absl::StatusOr<Call::Hold> Session::Admit(int64_t bytes) {
  bytes += kRequestOverheadBytes;
  WARPLINE_ASSIGN_OR_RETURN(Budget::Lease lease,
                            services_.admitted.Take(call_.info().connection, bytes));
  return call_.Charge(bytes, std::move(lease));
}

void Session::Advance(Entry& entry) {
  if (entry.running) return;
  if (!entry.outcome.status.ok() || (entry.steps.empty() && !entry.awaits_pieces)) {
    return Complete(entry);
  }
  if (entry.steps.empty()) return;
  entry.running = true;
  services_.engine.Submit(entry.steps.front().job, entry.deadline,
                          [this, &entry, call = call_.shared_from_this()](
                              const absl::Status& status, const Timing& timing) {
                            call->Post([=, this, &entry] { OnJobDone(entry, status, timing); });
                          });
}

// With an OK status, this only advances.
void Session::Fail(Entry& entry, const absl::Status& status) {
  entry.outcome.status.Update(status);
  if (entry.running && !status.ok()) services_.engine.Cancel(entry.steps.front().job, status);
  Advance(entry);
}

void Session::OnJobDone(Entry& entry, const absl::Status& status, const Timing& timing) {
  entry.running = false;
  entry.steps.pop_front();
  entry.last_progress = Clock::now();
  const Timing before = entry.outcome.timing.value_or(Timing{});
  entry.outcome.timing = {before.queue + timing.queue, before.copy + timing.copy,
                          before.kernel + timing.kernel, timing.launch_rows};
  Fail(entry, status);
}

void Session::Complete(Entry& entry) {
  Outcome outcome = std::move(entry.outcome);
  absl::StatusOr<Reply> result = outcome.status.ok() ? entry.finish() : outcome.status;
  outcome.status = result.status();
  outcome.total = Clock::now() - entry.arrival;
  const uint64_t tag = entry.tag;
  Call::Hold hold = std::move(entry.hold);
  entries_.erase(tag);

  Reply reply = result.ok() ? *std::move(result) : Reply{};
  if (outcome.status.ok()) {
    AddTiming(outcome.timing.value_or(Timing{}), outcome.total, reply.message);
  } else {
    reply.message.mutable_error()->set_code(outcome.status.raw_code());
    reply.message.mutable_error()->set_message(std::string(outcome.status.message()));
    if (outcome.operation == Operation::kPut) broken_uploads_.push_back(tag);
    if (broken_uploads_.size() > kBrokenUploadsKept) broken_uploads_.pop_front();
  }
  reply.message.set_done(true);
  services_.Record(call_.info(), outcome);
  Answer(tag, std::move(reply), std::move(hold));
  FinishIfIdle();
}

void Session::ForEachEntry(absl::FunctionRef<void(Entry&)> visit) {
  for (auto next = entries_.begin(); next != entries_.end();) visit((next++)->second);
}

void Session::Answer(uint64_t tag, Reply reply, Call::Hold hold) {
  reply.message.set_tag(tag);
  protocol_->Answer(std::move(reply), std::move(hold), call_);
}

// For an error that belongs to no one request.
void Session::End(const absl::Status& status) {
  end_status_.Update(status);
  call_.Finish(status);
}

void Session::FinishIfIdle() {
  if (protocol_->flow() != Flow::kManyRequests || !entries_.empty()) return;
  if (input_over_) call_.Finish(absl::OkStatus());
  if (services_.draining) call_.Finish(Stopping());
}

}  // namespace warpline::server
