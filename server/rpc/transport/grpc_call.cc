#include "server/rpc/transport/grpc_call.h"

#include "absl/strings/str_format.h"
#include "proto/grpc_bridge.h"
#include "server/base/random.h"

namespace warpline::server {

Call::Info DescribeCall(const grpc::ServerContext& context) {
  const auto header = [&headers = context.client_metadata()](const char* key) {
    const auto it = headers.find(key);
    return it == headers.end() ? std::string() : std::string(it->second.data(), it->second.size());
  };
  Call::Info info{context.peer(), header("x-request-id"), header("traceparent"),
                  Clock::time_point::max()};
  if (info.request_id.empty()) info.request_id = absl::StrFormat("%016x", RandomWord());
  const auto left = context.deadline() - std::chrono::system_clock::now();
  if (left < std::chrono::years(1)) info.deadline = Clock::now() + left;
  return info;
}

GrpcCall::GrpcCall(const Limits& limits, ReceiveGate& gate, SparePollers& spare_pollers,
                   const Log& log)
    : limits_(limits), gate_(gate), spare_pollers_(spare_pollers), log_(log) {}

void GrpcCall::Accept(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue,
                      Completion arrived) {
  Completion* done = Then(&GrpcCall::OnDone);
  context_.AsyncNotifyWhenDone(done);
  service.RequestCall(&context_, &stream_, &queue, &queue,
                      new Completion([this, done, arrived = std::move(arrived)](bool ok) {
                        if (ok) info_ = DescribeCall(context_);
                        arrived(ok);
                        if (!ok) delete done;  // gRPC returns it only for a call that started.
                      }));
}

void GrpcCall::Start(std::unique_ptr<Handler> handler, std::shared_ptr<const void> admission) {
  handler_ = std::move(handler);
  admission_ = std::move(admission);
  last_active_ = Clock::now();
}

void GrpcCall::Drain() {
  Post([this] {
    if (handler_ != nullptr) handler_->OnDrain();
  });
}

void GrpcCall::Tick() {
  Post([this] { CheckTimeouts(); });
}

void GrpcCall::Post(std::function<void()> task) {
  const std::shared_ptr<Call> alive = shared_from_this();
  Lock lock(mutex_);
  tasks_.push_back(std::move(task));
  if (std::exchange(running_tasks_, true)) return;
  while (!tasks_.empty()) {
    std::function<void()> next = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(next, nullptr)();
    WriteIfWanted();
    ReadIfWanted();
    lock.lock();
  }
  running_tasks_ = false;
}

Call::Hold GrpcCall::Charge(int64_t bytes, std::shared_ptr<const void> also) {
  // However large, one request leaves the window open for its own cancellation.
  bytes = std::min(bytes, limits_.stream_window_bytes() * 3 / 4);
  held_bytes_ += bytes;
  return {this, [this, bytes, also = std::move(also)](const void*) { held_bytes_ -= bytes; }};
}

void GrpcCall::Greet(const std::string& key, const std::string& value) {
  if (output_over_) return;
  context_.AddInitialMetadata(key, value);
  writing_since_ = Clock::now();
  stream_.SendInitialMetadata(Then(&GrpcCall::OnWritten));
}

void GrpcCall::Send(absl::Cord message, Hold hold) {
  if (!final_status_) outbox_.emplace_back(std::move(message), std::move(hold));
}

void GrpcCall::Finish(absl::Status status) {
  if (!final_status_) final_status_ = std::move(status);
  input_over_ = true;
}

Completion* GrpcCall::Then(void (GrpcCall::*method)(bool)) {
  return new Completion([this, method, alive = shared_from_this()](bool ok) {
    Post([this, method, ok] { (this->*method)(ok); });
  });
}

void GrpcCall::ReadIfWanted() {
  if (handler_ == nullptr || input_over_ || reading_since_) return;
  if (handler_->streams_input()) {
    // A stream's next read may wait for minutes, so it takes no slot at the gate.
    if (held_bytes_ < limits_.stream_window_bytes()) Read();
  } else if (ticket_ == nullptr) {
    ticket_ = gate_.Enter(info_.connection, [this, weak = weak_from_this()] {
      if (const auto alive = weak.lock()) Post([this] { Read(); });
    });
  }
}

void GrpcCall::Read() {
  if (input_over_) return;
  reading_since_ = Clock::now();
  stream_.Read(&incoming_, Then(&GrpcCall::OnRead));
}

void GrpcCall::WriteIfWanted() {
  if (output_over_ || writing_since_ || (outbox_.empty() && !final_status_)) return;
  writing_since_ = Clock::now();
  Completion* written = Then(&GrpcCall::OnWritten);
  if (outbox_.empty()) {
    output_over_ = true;
    return stream_.Finish(ToGrpcStatus(*final_status_), written);
  }
  const grpc::ByteBuffer message = ToByteBuffer(std::move(outbox_.front().first));
  written_hold_ = std::move(outbox_.front().second);
  outbox_.pop_front();
  grpc::WriteOptions options;
  if (outbox_.empty() && final_status_) {
    output_over_ = true;
    return stream_.WriteAndFinish(message, options, ToGrpcStatus(*final_status_), written);
  }
  // Replies from one launch then leave in one system call.
  if (!outbox_.empty()) options.set_buffer_hint();
  stream_.Write(message, options, written);
}

void GrpcCall::OnRead(bool ok) {
  reading_since_.reset();
  last_active_ = Clock::now();
  spare_pollers_.NoteMessage(this, /*alone=*/held_bytes_ == 0);
  const absl::Cord message = ToCord(incoming_);
  incoming_.Clear();
  if (!input_over_) {
    input_over_ = !ok || !handler_->streams_input();
    ok ? handler_->OnMessage(message) : handler_->OnEndOfInput();
  }
  ticket_ = nullptr;
}

void GrpcCall::OnWritten(bool ok) {
  writing_since_.reset();
  last_active_ = Clock::now();
  written_hold_ = nullptr;
  if (!ok) output_over_ = true;
}

void GrpcCall::OnDone(bool /*ok*/) {
  Finish(absl::CancelledError());
  output_over_ = true;
  outbox_.clear();
  ticket_ = nullptr;
  if (handler_ != nullptr) handler_->OnClosed(context_.IsCancelled());
}

void GrpcCall::CheckTimeouts() {
  const Clock::time_point now = Clock::now();
  if (writing_since_ && now - *writing_since_ > limits_.stall_timeout) {
    log_.Write(Log::Level::kWarning, "replies went unread past --stall-timeout",
               {{"request_id", info_.request_id}, {"peer", info_.connection}});
    context_.TryCancel();  // A status would only queue behind them.
  }
  if (handler_ == nullptr) return;
  if (ticket_ != nullptr && reading_since_ && now - *reading_since_ > limits_.stall_timeout) {
    Finish(absl::DeadlineExceededError("the request did not arrive within --stall-timeout"));
  }
  if (handler_->streams_input() && held_bytes_ == 0 && now - last_active_ > limits_.idle_timeout) {
    Finish(absl::UnavailableError("the stream was idle past --idle-timeout; try again"));
  }
  handler_->OnTick(now, /*reading=*/reading_since_.has_value());
}

}  // namespace warpline::server
