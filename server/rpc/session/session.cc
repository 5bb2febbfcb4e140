#include "server/rpc/session/session.h"

#include <utility>

#include "server/ops/table.h"
#include "tensor/status_macros.h"

namespace warpline::server {

using Flow = Protocol::Flow;

Session::Session(Services& services, Call& call, std::unique_ptr<Protocol> protocol)
    : services_(services),
      call_(call),
      protocol_(std::move(protocol)),
      admission_(services.admitted, call),
      uploads_(admission_, protocol_->flow()),
      upload_silence_(services.limits.stall_timeout),
      temporary_silence_(services.limits.stall_timeout) {
  if (protocol_->flow() == Flow::kManyRequests) call_.Greet("warpline-replica", services_.replica);
  if (services_.draining) Session::OnDrain(Stopping());
}

void Session::OnMessage(const absl::Cord& message) {
  had_message_ = true;
  if (protocol_->has_bundles() && IsBundle(message)) return OnBundle(message);
  OnRequest(message, /*bundled=*/false);
}

void Session::OnBundle(const absl::Cord& bundle) {
  const absl::StatusOr<std::vector<absl::Cord>> members = SplitBundle(bundle);
  if (!members.ok()) return EndCall(members.status());
  call_.AllowBundles();
  // Or an idle lane would read all of the weights for the first request alone.
  const Engine::Gathering gathering(services_.engine);
  for (const absl::Cord& member : *members) {
    if (call_error_.ok()) OnRequest(member, /*bundled=*/true);
  }
}

void Session::OnRequest(const absl::Cord& message, bool bundled) {
  absl::StatusOr<Request> request = protocol_->Translate(message);
  if (!request.ok()) return EndCall(request.status());
  request->wire_bytes = static_cast<int64_t>(message.size());
  request->bundled = bundled;
  const v1::RunRequest& run = request->message;
  const auto open = requests_.find(run.tag());
  if (open == requests_.end()) {
    if (!run.has_cancel() && !uploads_.IsLeftover(run)) Begin(*request);
  } else if (run.has_cancel()) {
    open->second.Fail(absl::CancelledError("the caller cancelled it"));
  } else if (run.has_put() && uploads_.Has(run.tag())) {
    uploads_.Continue(*request);
  } else {
    EndCall(Invalid("tag: ", run.tag(), " belongs to a request that is not done"));
  }
}

void Session::OnEndOfInput() {
  if (Clock::now() >= call_.info().deadline) return;  // OnClosed follows, with the true cause.
  input_over_ = true;
  if (!had_message_ && protocol_->flow() != Flow::kManyRequests) {
    return EndCall(Invalid("the call ended without a request message"));
  }
  uploads_.OnEndOfInput();
  FinishIfIdle();
}

void Session::OnClosed(bool cut_short) {
  // The caller's clock starts before ours, so its deadline looks to us like an early cancellation.
  const bool late = Clock::now() + std::chrono::milliseconds(5) >= call_.info().deadline;
  const absl::Status status = late ? absl::DeadlineExceededError("the call's deadline passed")
                                   : absl::CancelledError("the call ended");
  if (cut_short && !had_message_ && protocol_->flow() != Flow::kManyRequests) {
    call_error_ = {status.code(),
                   "the call ended before a request within --max-message-bytes came"};
  }
  if (!call_error_.ok()) services_.Record(call_.info(), {.status = call_error_});
  for (auto next = requests_.begin(); next != requests_.end();) (next++)->second.Fail(status);
  stream_weights_ = {};
}

void Session::OnDrain(const absl::Status& reason) {
  draining_.Update(reason);
  // An upload could take any time, and the store of a server that is stopping goes with it.
  if (protocol_->flow() == Flow::kOneUpload && requests_.empty()) return EndCall(reason);
  uploads_.FailAll(reason);
  FinishIfIdle();
}

void Session::OnTick(const Call::Tick& tick) {
  upload_silence_.Tick(tick.now, !tick.reading || tick.message_arriving);
  if (protocol_->flow() == Flow::kOneUpload && !had_message_ && upload_silence_.Expired()) {
    EndCall(UploadStalled());
  }
  uploads_.FailOverdue(tick.now, upload_silence_);

  temporary_silence_.Tick(tick.now, !tick.reading || tick.host_sending);
  std::erase_if(stream_weights_.temporaries, [&](const auto& one) {
    return temporary_silence_.Expired(one.second->incomplete_since().value_or(tick.now));
  });
}

void Session::Begin(const Request& request) {
  const v1::RunRequest& run = request.message;
  const Operation* operation = FindOperation(run.kind_case());
  const auto on_over = [this, upload = run.has_put()](OpenRequest& open, Reply reply,
                                                      const Outcome& outcome) {
    OnOver(open, upload, std::move(reply), outcome);
  };
  OpenRequest& open = requests_
                          .try_emplace(run.tag(), request, operation ? operation->name : kOther,
                                       services_.engine, call_, on_over)
                          .first->second;
  absl::StatusOr<Work> work = Plan(operation, request, open);
  if (!work.ok()) return open.Fail(work.status());
  open.Add(std::move(work->jobs));
  open.finish = std::exchange(work->finish, nullptr);
  if (work->upload != nullptr) return uploads_.Begin(open, std::move(work->upload), request);
  open.Advance();
}

absl::StatusOr<Work> Session::Plan(const Operation* operation, const Request& request,
                                   OpenRequest& open) {
  WARPLINE_RETURN_IF_ERROR(request.status);
  if (streams_input()) WARPLINE_RETURN_IF_ERROR(draining_);
  if (operation == nullptr) {
    return Invalid("kind: missing; set sample, gemm, put or another kind of request");
  }
  const auto admit = [&](int64_t bytes) {
    WARPLINE_ASSIGN_OR_RETURN(open.hold, admission_.Admit(request.wire_bytes + bytes));
    return absl::OkStatus();
  };
  const auto emit = [this, tag = open.tag(), weak = call_.weak_from_this()](Reply reply) {
    const std::shared_ptr<Call> call = weak.lock();
    if (call == nullptr) return;
    call->Post([this, tag, reply = std::move(reply)]() mutable {
      const auto found = requests_.find(tag);
      if (found != requests_.end()) Answer(tag, std::move(reply), found->second.hold);
    });
  };
  return operation->plan(request.message,
                         {services_.catalog,
                          services_.screens,
                          stream_weights_,
                          call_.info().connection,
                          {request.attachments, services_.regions, call_.info().regions_key},
                          request.message.priority(),
                          admit,
                          emit});
}

void Session::OnOver(OpenRequest& open, bool upload, Reply reply, const Outcome& outcome) {
  const uint64_t tag = open.tag();
  Call::Hold hold = open.hold.held() && !upload ? std::move(open.hold) : admission_.HoldForReply();
  if (upload) uploads_.Forget(tag, /*failed=*/!outcome.status.ok());
  requests_.erase(tag);
  services_.Record(call_.info(), outcome, /*changed_store=*/upload);
  Answer(tag, std::move(reply), std::move(hold));
  FinishIfIdle();
}

void Session::Answer(uint64_t tag, Reply reply, Call::Hold hold) {
  reply.message.set_tag(tag);
  protocol_->Answer(std::move(reply), std::move(hold), call_);
}

void Session::EndCall(const absl::Status& error) {
  call_error_.Update(error);
  call_.Finish(error);
}

void Session::FinishIfIdle() {
  if (protocol_->flow() != Flow::kManyRequests || !requests_.empty()) return;
  if (input_over_) call_.Finish(absl::OkStatus());
  if (!draining_.ok()) call_.Finish(draining_);
}

}  // namespace warpline::server
