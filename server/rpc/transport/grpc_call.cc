#include "server/rpc/transport/grpc_call.h"

#include <grpc/grpc_security.h>

#include "absl/hash/hash.h"
#include "absl/strings/str_format.h"
#include "proto/codec.h"
#include "proto/grpc_bridge.h"
#include "proto/region_socket.h"
#include "server/base/errors.h"
#include "server/base/random.h"

namespace warpline::server {

namespace {

// Long enough for a large message to show itself by filling its flow-control window.
constexpr std::chrono::milliseconds kFirstLookAfter(10);
constexpr std::chrono::milliseconds kLongestBetweenLooks(200);
constexpr std::chrono::milliseconds kBetweenNotes(2);
// A transfer shares its connection's count of bytes with other calls. While it waits, the count may
// grow by this many times its own size.
constexpr int64_t kTransfersAtOnce = 64;
// Less than this since the last whole message is not a large one on its way.
constexpr int64_t kPartOfAMessage = 1024;
// Replies stop joining a bundle at this size, and a larger one travels alone.
constexpr size_t kBundleBytes = size_t{1} << 20;

// gRPC gives all peers on a Unix socket the same name. But each connection has its own
// authentication context, even without TLS.
std::string ConnectionName(grpc::ServerContext& context) {
  std::string peer = context.peer();
  if (!peer.starts_with("unix")) return peer;
  grpc_auth_context* const connection = grpc_call_auth_context(context.c_call());
  const size_t number = absl::Hash<const void*>()(connection);
  grpc_auth_context_release(connection);
  return absl::StrFormat("unix:%016x", number);
}

}  // namespace

Call::Info DescribeCall(grpc::ServerContext& context) {
  const auto header = [&headers = context.client_metadata()](const char* key) {
    const auto it = headers.find(key);
    return it == headers.end() ? std::string() : std::string(it->second.data(), it->second.size());
  };
  Call::Info info{ConnectionName(context), header("x-request-id"), header("traceparent"),
                  header(kRegionsKeyHeader), Clock::time_point::max()};
  if (info.request_id.empty()) info.request_id = absl::StrFormat("%016x", RandomWord());
  const auto left = context.deadline() - std::chrono::system_clock::now();
  if (left < std::chrono::years(1)) info.deadline = Clock::now() + left;
  return info;
}

void GrpcCall::Accept(grpc::AsyncGenericService& service, Completion arrived) {
  Completion* done = Then(&GrpcCall::OnDone);
  context_.AsyncNotifyWhenDone(done);
  service.RequestCall(&context_, &stream_, &around_.queue, &around_.queue,
                      new Completion([this, done, arrived = std::move(arrived)](bool ok) {
                        if (ok) info_ = DescribeCall(context_);
                        arrived(ok);
                        if (!ok) delete done;  // gRPC returns it only for a call that started.
                      }));
}

void GrpcCall::Start(std::unique_ptr<Handler> handler, Claim<Dispatcher> admission) {
  handler_ = std::move(handler);
  admission_ = std::move(admission);
  started_ = last_active_ = Clock::now();
  traffic_ = around_.connections.Find(info_.connection);
  mark_at_arrival_ = traffic_->mark();
  traffic_->NoteCall();
}

void GrpcCall::Drain() {
  Post([this] {
    if (handler_ != nullptr) handler_->OnDrain(Stopping());
  });
}

void GrpcCall::CheckTimeouts() {
  Post([this] { OnTick(); });
}

void GrpcCall::RecheckIfOlder(Clock::time_point cutoff, Recheck recheck) {
  Post([this, cutoff, recheck = std::move(recheck)] {
    if (handler_ == nullptr || final_status_ || started_ > cutoff) return;
    const absl::Status status = recheck(*context_.auth_context());
    if (status.ok()) return;
    around_.log.Write(Log::Level::kWarning, "ending a call",
                      {{"peer", info_.connection}, {"error", std::string(status.message())}});
    handler_->OnDrain(status);
  });
}

void GrpcCall::Post(std::function<void()> task) {
  const std::shared_ptr<Call> alive = shared_from_this();
  if (!Enqueue({std::move(task)})) return;
  do {
    if (!RunNextTask()) return;
  } while (NextIs(&Task::brief));
  // This thread may be a lane, and what came in meanwhile may be a large message to parse.
  HandOver();
}

void GrpcCall::PostToPoller(std::function<void()> task) {
  const std::shared_ptr<Call> alive = shared_from_this();
  if (Enqueue({.run = std::move(task), .makes_reply = true})) HandOver();
}

void GrpcCall::HandOver() {
  hand_over_.Set(
      &around_.queue, gpr_inf_past(GPR_CLOCK_MONOTONIC),
      new Completion([this, alive = shared_from_this()](bool /*ok*/) { RunAllTasks(); }));
}

bool GrpcCall::Enqueue(Task task) {
  const Lock lock(mutex_);
  tasks_.push_back(std::move(task));
  return !std::exchange(running_tasks_, true);
}

bool GrpcCall::RunNextTask() {
  Lock lock(mutex_);
  std::function<void()> task = std::move(tasks_.front().run);
  tasks_.pop_front();
  lock.unlock();
  std::exchange(task, nullptr)();
  if (!bundles_ || !NextIs(&Task::makes_reply)) WriteIfWanted();
  ReadIfWanted();
  lock.lock();
  running_tasks_ = !tasks_.empty();
  return running_tasks_;
}

bool GrpcCall::NextIs(bool Task::* property) {
  const Lock lock(mutex_);
  return !tasks_.empty() && tasks_.front().*property;
}

void GrpcCall::RunAllTasks() {
  while (RunNextTask()) {
  }
}

Call::Hold GrpcCall::Charge(int64_t bytes, Budget::Lease also) {
  // However large, one request leaves the window open for its own cancellation.
  bytes = std::min(bytes, around_.limits.stream_window_bytes() * 3 / 4);
  held_bytes_ += bytes;
  return Hold([this, bytes, also = std::move(also)] { held_bytes_ -= bytes; });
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
    const bool brief = method == &GrpcCall::OnWritten;
    if (Enqueue({[this, method, ok] { (this->*method)(ok); }, brief})) RunAllTasks();
  });
}

void GrpcCall::ReadIfWanted() {
  if (handler_ == nullptr || input_over_ || reading_since_) return;
  if (handler_->streams_input()) {
    // A stream's next read may wait for minutes, so it takes no slot at the gate.
    if (held_bytes_ < around_.limits.stream_window_bytes()) Read();
  } else if (!ticket_.place.held()) {
    EnterGate();
  }
}

void GrpcCall::EnterGate() {
  const auto granted = std::make_shared<std::atomic<bool>>(false);
  ticket_ = around_.gate.Enter(info_.connection, [this, granted, weak = weak_from_this()] {
    *granted = true;
    if (const auto alive = weak.lock()) Post([this] { Read(); });
  });
  if (!*granted) WaitAtGate();
}

// The other calls of a burst may not have been counted yet, so it looks again, less and less often.
void GrpcCall::WaitAtGate() {
  gate_patience_ = std::clamp(2 * gate_patience_, kFirstLookAfter, kLongestBetweenLooks);
  gate_timer_.Set(&around_.queue, std::chrono::system_clock::now() + gate_patience_,
                  Then(&GrpcCall::OfferAsSmall));
}

void GrpcCall::OfferAsSmall(bool /*ok*/) {
  if (input_over_ || reading_since_) return;
  traffic_->OnlySmallCallsSince(mark_at_arrival_) ? around_.gate.NoteSmall(ticket_) : WaitAtGate();
}

void GrpcCall::Read() {
  if (input_over_) return;
  reading_since_ = Clock::now();
  read_progress_ = ProgressMeter(kTransfersAtOnce * around_.limits.max_message_bytes);
  stream_.Read(&incoming_, Then(&GrpcCall::OnRead));
}

void GrpcCall::WriteIfWanted() {
  if (output_over_ || writing_since_ || (outbox_.empty() && !final_status_)) return;
  writing_since_ = Clock::now();
  Completion* written = Then(&GrpcCall::OnWritten);
  const bool has_message = !outbox_.empty();
  const grpc::ByteBuffer message = ToByteBuffer(TakeFromOutbox());
  if (outbox_.empty() && final_status_ && IsRetryable(*final_status_)) {
    context_.AddTrailingMetadata(kRetryable, "true");
  }
  if (!has_message) {
    output_over_ = true;
    return stream_.Finish(ToGrpcStatus(*final_status_), written);
  }
  write_progress_ = ProgressMeter(kTransfersAtOnce * static_cast<int64_t>(message.Length()));
  grpc::WriteOptions options;
  if (outbox_.empty() && final_status_) {
    output_over_ = true;
    return stream_.WriteAndFinish(message, options, ToGrpcStatus(*final_status_), written);
  }
  // Replies from one launch then leave in one system call.
  if (!outbox_.empty()) options.set_buffer_hint();
  stream_.Write(message, options, written);
}

absl::Cord GrpcCall::TakeFromOutbox() {
  size_t count = 0;
  for (size_t bytes = 0; count < std::min(outbox_.size(), bundles_ ? kMaxBundled : 1); ++count) {
    bytes += outbox_[count].first.size();
    if (count > 0 && bytes > kBundleBytes) break;
  }
  absl::Cord message;
  for (size_t i = 0; i < count; ++i, outbox_.pop_front()) {
    auto& [next, hold] = outbox_.front();
    if (count > 1) message.Append(BundlePrefix(next));
    message.Append(std::move(next));
    written_holds_.push_back(std::move(hold));
  }
  return message;
}

void GrpcCall::OnRead(bool ok) {
  reading_since_.reset();
  last_active_ = Clock::now();
  // A busy stream is spared a system call for each message.
  if (!handler_->streams_input() || last_active_ - last_noted_ > kBetweenNotes) {
    traffic_->NoteMessage();
    last_noted_ = last_active_;
  }
  around_.spare_pollers.NoteMessage(this, /*alone=*/held_bytes_ == 0);
  const absl::Cord message = ToCord(incoming_);
  incoming_.Clear();
  if (!input_over_) {
    input_over_ = !ok || !handler_->streams_input();
    ok ? handler_->OnMessage(message) : handler_->OnEndOfInput();
  }
  ticket_ = {};
}

void GrpcCall::OnWritten(bool ok) {
  writing_since_.reset();
  last_active_ = Clock::now();
  written_holds_.clear();
  if (!ok) output_over_ = true;
}

void GrpcCall::OnDone(bool /*ok*/) {
  Finish(absl::CancelledError());
  output_over_ = true;
  outbox_.clear();
  if (ticket_.place.held())
    traffic_->NoteMessage();  // What came of it says nothing of later calls.
  ticket_ = {};
  if (handler_ != nullptr) handler_->OnClosed(context_.IsCancelled());
}

void GrpcCall::OnTick() {
  const Clock::time_point now = Clock::now();
  const Limits& limits = around_.limits;
  if (writing_since_ && traffic_ != nullptr && write_progress_.Advanced(traffic_->sent())) {
    writing_since_ = now;
  }
  if (writing_since_ && now - *writing_since_ > limits.stall_timeout) {
    around_.log.Write(Log::Level::kWarning, "replies went unread past --stall-timeout",
                      {{"request_id", info_.request_id}, {"peer", info_.connection}});
    context_.TryCancel();  // A status would only queue behind them.
  }
  if (handler_ == nullptr) return;
  const bool arriving = MessageArriving();
  if (arriving) traffic_->host() = *reading_since_ = last_active_ = now;
  if (ticket_.place.held() && reading_since_ && now - *reading_since_ > limits.stall_timeout) {
    Finish(absl::DeadlineExceededError("the request did not arrive within --stall-timeout"));
  }
  const Clock::time_point previous = std::exchange(last_tick_, now);
  if (handler_->NeededSince(previous)) last_active_ = now;
  if (handler_->streams_input() && held_bytes_ == 0 && now - last_active_ > limits.idle_timeout) {
    Finish(Retryable(absl::UnavailableError("the stream was idle past --idle-timeout")));
  }
  handler_->OnTick({.now = now,
                    .reading = reading_since_.has_value(),
                    .message_arriving = arriving,
                    .host_sending = traffic_->host().load() >= previous});
}

bool GrpcCall::MessageArriving() {
  if (!reading_since_) return false;
  const int64_t received = traffic_->received();
  return read_progress_.Advanced(received) &&
         received - traffic_->mark().received >= kPartOfAMessage;
}

}  // namespace warpline::server
