#include "client/transport/transport.h"

#include <grpcpp/alarm.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <atomic>
#include <bitset>
#include <deque>
#include <mutex>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/transport/target.h"
#include "client/transport/tls.h"
#include "proto/codec.h"
#include "proto/grpc_bridge.h"
#include "proto/grpc_setup.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

using Metadata = std::map<std::string, std::string>;

// How long a replica may be silent while a stream opens, and after that. With other replicas to
// turn to, it gets less time.
constexpr absl::Duration kOpenSilence = absl::Seconds(5);
constexpr absl::Duration kSilenceAlone = absl::Seconds(20);
constexpr absl::Duration kSilenceAmongSeveral = absl::Seconds(kPingSeconds + 5);
// After this much silence, new calls are steered to other replicas.
constexpr absl::Duration kDoubtAfter = absl::Seconds(2);
// After this much a ping is overdue, and the replica is tried on a new connection.
constexpr absl::Duration kProbeAfter = absl::Seconds(kPingSeconds + 2);
// How often a waiting stream looks at its socket.
constexpr absl::Duration kLookInterval = absl::Milliseconds(200);
// How long an abandoned write may take to drain before its connection is cut.
constexpr absl::Duration kDrainTime = absl::Milliseconds(250);
// Requests that follow the first replies of a long bundle do not wait for the last.
constexpr size_t kRepliesBetweenWrites = 7;

class GrpcStream final : public WholeStream {
 public:
  GrpcStream(Transport& transport, Channel channel, const std::string& method,
             const Metadata& metadata)
      : transport_(transport), channel_(std::move(channel)) {
    for (const auto& [key, value] : metadata) context_.AddMetadata(key, value);
    rpc_ = grpc::GenericStub(channel_->grpc)
               .PrepareCall(&context_, "/warpline.v1.WarplineService/" + method, &queue_);
    rpc_->StartCall(Begin(kWrite));
  }

  ~GrpcStream() override {
    context_.TryCancel();
    while (pending_.any() || waking_) {
      if (!Poll(Now() + kDrainTime)) channel_->sockets->Cut(context_.peer());
    }
    queue_.Shutdown();
  }

  absl::Status AwaitReplica(CallContext& call) {
    WARPLINE_RETURN_IF_ERROR(Await(call, kWrite));
    rpc_->ReadInitialMetadata(Begin(kRead));
    WARPLINE_RETURN_IF_ERROR(Await(call, kRead));
    const auto& metadata = context_.GetServerInitialMetadata();
    const auto found = metadata.find("warpline-replica");
    if (found == metadata.end()) return Ended(call);
    replica_.assign(found->second.data(), found->second.size());
    peer_ = context_.peer();
    replica_heard_ = transport_.liveness().OfReplica(replica_);
    peer_heard_ = transport_.liveness().OfPeer(peer_);
    Hear();
    limit_ = kSilenceAlone;
    return absl::OkStatus();
  }

  absl::StatusOr<absl::Cord> Unary(CallContext& call, absl::Cord request) {
    WARPLINE_RETURN_IF_ERROR(Await(call, kWrite));
    limit_ = kSilenceAlone;
    rpc_->WriteLast(ToByteBuffer(std::move(request)), {}, Begin(kWrite));
    WARPLINE_RETURN_IF_ERROR(Await(call, kWrite));
    WARPLINE_ASSIGN_OR_RETURN(absl::Cord reply, ReceiveMessage(call));
    rpc_->Finish(&status_, Begin(kFinish));
    WARPLINE_RETURN_IF_ERROR(Await(call, kFinish));
    return reply;
  }

  // gRPC does this to a call that arrives as its server stops, which shows that one was there.
  bool cancelled_by_server() const { return cancelled_by_server_; }

  const std::string& replica() const override { return replica_; }
  const std::string& peer() const override { return peer_; }
  bool readable() const override { return !replies_.empty() || (reading_ && !pending_[kRead]); }

  absl::Status Send(CallContext& call, absl::Cord message) override {
    StartWriting(std::move(message));
    return Await(call, kWrite);
  }

  absl::StatusOr<absl::Cord> Receive(CallContext& call) override {
    if (replies_.empty()) {
      WARPLINE_ASSIGN_OR_RETURN(absl::Cord message, ReceiveMessage(call));
      if (!IsBundle(message)) return message;
      WARPLINE_ASSIGN_OR_RETURN(const std::vector<absl::Cord> members, SplitBundle(message));
      replies_.assign(members.begin(), members.end());
    }
    absl::Cord reply = std::move(replies_.front());
    replies_.pop_front();
    return reply;
  }

  absl::StatusOr<std::optional<absl::Cord>> ReceiveWhileSending(CallContext& call,
                                                                Source source) override {
    bool stop = false;
    const auto waiting = [&] {
      if (!pending_[kWrite] && succeeded_[kWrite]) {
        std::optional<absl::Cord> message = source();
        stop = !message;
        if (message && !message->empty()) StartWriting(*std::move(message));
      }
      return !stop && pending_[kRead];
    };
    if (replies_.empty()) {
      StartReading();
      WARPLINE_RETURN_IF_ERROR(WaitWhile(call, waiting));
    } else if (replies_.size() % kRepliesBetweenWrites == 0) {
      while (pending_[kWrite] && Poll(absl::InfinitePast())) {
      }
      waiting();
    }
    if (stop) return std::nullopt;
    return Receive(call);
  }

  void Wake() override {
    if (waking_.exchange(true)) return;
    const std::lock_guard lock(alarm_mutex_);
    alarm_.Set(&queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), &waking_);
  }

 private:
  enum Operation { kWrite, kRead, kFinish, kOperations };

  void StartWriting(absl::Cord message) {
    StartReading();
    unanswered_bytes_ += static_cast<int64_t>(message.size());
    rpc_->Write(ToByteBuffer(std::move(message)), Begin(kWrite));
  }

  absl::StatusOr<absl::Cord> ReceiveMessage(CallContext& call) {
    StartReading();
    WARPLINE_RETURN_IF_ERROR(Await(call, kRead));
    reading_ = false;
    unanswered_bytes_ = 0;
    Hear();
    absl::Cord message = ToCord(incoming_);
    incoming_.Clear();
    return message;
  }

  void* Begin(Operation operation) {
    pending_[operation] = true;
    return &succeeded_[operation];
  }

  void StartReading() {
    if (!std::exchange(reading_, true)) rpc_->Read(&incoming_, Begin(kRead));
  }

  // Takes one completion, unless `until` comes first.
  bool Poll(absl::Time until) {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(until)) !=
        grpc::CompletionQueue::GOT_EVENT) {
      return false;
    }
    if (tag == &waking_) {
      waking_ = false;
      return true;
    }
    *static_cast<bool*>(tag) = ok;
    pending_[static_cast<bool*>(tag) - succeeded_] = false;
    return true;
  }

  void Hear() const {
    if (replica_heard_ == nullptr) return;
    replica_heard_->Now();
    peer_heard_->Now();
  }

  // When any stream last heard from the other end of this one.
  absl::Time LastHeard() const {
    return (replica_heard_ ? replica_heard_ : transport_.liveness().OfPeer(context_.peer()))
        ->last();
  }

  // Opens streams on a new connection until this stream's replica answers one, or `time` is up. A
  // replica behind a proxy that buffers can be alive while this connection is silent.
  void Probe(CallContext& call, absl::Duration time) {
    if (replica_heard_ == nullptr || replica_heard_->probing.exchange(true)) return;
    const absl::Time heard = replica_heard_->last();
    CallContext probe({.timeout = time, .deadline = call.deadline()});
    const CallContext::Watch watch(call, [&] { probe.Cancel(); });
    const Channel channel = transport_.NewChannel();
    while (transport_.OpenRun(probe, channel).ok() && replica_heard_->last() == heard &&
           !Poll(Now() + kLookInterval / 4)) {
    }
    replica_heard_->probing = false;
  }

  absl::Status Complete(CallContext& call, Operation operation) {
    return WaitWhile(call, [&] { return pending_[operation]; });
  }

  // Stops early if the call ends or the replica is lost.
  absl::Status WaitWhile(CallContext& call, absl::FunctionRef<bool()> waiting) {
    Liveness& liveness = transport_.liveness();
    const CallContext::Watch watch(call, [this] { context_.TryCancel(); });
    const absl::Time start = Now();
    Silence silence(start, liveness.several() ? std::min(limit_, kSilenceAmongSeveral) : limit_,
                    unanswered_bytes_);
    bool doubted = false;
    while (waiting() && call.status().ok()) {
      if (Poll(std::min(call.deadline(), Now() + kLookInterval))) continue;
      const absl::Time heard = LastHeard();
      const absl::Status alive =
          silence.Update(Now(), channel_->sockets->Measure(context_.peer()), heard);
      const bool suspect =
          silence.length() >= kDoubtAfter || (!call.status().ok() && heard < start);
      if (!alive.ok() || (suspect && liveness.several() && !std::exchange(doubted, true))) {
        liveness.Doubt();
      }
      WARPLINE_RETURN_IF_ERROR(alive);
      if (silence.length() >= kProbeAfter) Probe(call, silence.left());
    }
    return call.status();
  }

  absl::Status Await(CallContext& call, Operation operation) {
    WARPLINE_RETURN_IF_ERROR(Complete(call, operation));
    return succeeded_[operation] ? absl::OkStatus() : Ended(call);
  }

  // Why the stream is over.
  absl::Status Ended(CallContext& call) {
    rpc_->Finish(&status_, Begin(kFinish));
    WARPLINE_RETURN_IF_ERROR(Complete(call, kFinish));
    cancelled_by_server_ = status_.error_code() == grpc::CANCELLED;
    const auto& trailers = context_.GetServerTrailingMetadata();
    if (const auto retryable = trailers.find("warpline-retryable");
        retryable != trailers.end() && retryable->second == "true" && !status_.ok()) {
      return MarkRetryable(FromGrpcStatus(status_));
    }
    switch (status_.error_code()) {
      case grpc::OK:
      case grpc::CANCELLED:
      case grpc::DEADLINE_EXCEEDED:
      case grpc::INTERNAL:
      case grpc::UNKNOWN:
        return absl::UnavailableError(absl::StrCat("the stream ended: ", status_.error_message()));
      default:
        return FromGrpcStatus(status_);
    }
  }

  Transport& transport_;
  const Channel channel_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> rpc_;
  std::bitset<kOperations> pending_;
  bool succeeded_[kOperations] = {};
  bool reading_ = false;  // A read has begun whose message Receive has not returned.
  grpc::ByteBuffer incoming_;
  std::deque<absl::Cord> replies_;    // The rest of a bundle.
  std::atomic<bool> waking_ = false;  // The alarm is set, and its tag.
  std::mutex alarm_mutex_;
  grpc::Alarm alarm_;
  grpc::Status status_;
  bool cancelled_by_server_ = false;
  int64_t unanswered_bytes_ = 0;
  absl::Duration limit_ = kOpenSilence;
  // These four are set once a Run stream is open.
  std::string replica_;
  std::string peer_;
  std::shared_ptr<Heard> replica_heard_;
  std::shared_ptr<Heard> peer_heard_;
};

// gRPC aborts on metadata that HTTP/2 cannot carry.
absl::Status CheckMetadata(const Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    if (key.empty() ||
        key.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_.") != std::string::npos ||
        !std::ranges::all_of(value, absl::ascii_isprint)) {
      return absl::InvalidArgumentError(
          absl::StrCat("metadata \"", absl::CHexEscape(key),
                       "\": a key is lower case, digits and -_. and a value is printable ASCII"));
    }
  }
  return absl::OkStatus();
}

class GrpcTransport final : public Transport {
 public:
  GrpcTransport(ClientOptions options, std::shared_ptr<grpc::ChannelCredentials> credentials)
      : options_(std::move(options)), credentials_(std::move(credentials)) {}

  Channel NewChannel() const override {
    auto channel = std::make_shared<ChannelParts>();
    channel->sockets = std::make_unique<Sockets>(options_.target);
    grpc::ChannelArguments arguments;
    arguments.SetLoadBalancingPolicyName("round_robin");
    arguments.SetMaxReceiveMessageSize(-1);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    // gRPC's own retries would keep references to the caller's memory.
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
    arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2'000);
    arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 5'000);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 1'000 * kPingSeconds);
    // Long, because liveness.h judges the connections that a call is waiting on.
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, channel->sockets->keepalive_timeout_ms());
    for (const char* name : kAnswerTimeoutArguments) {
      arguments.SetInt(name, kAnswerTimeoutMilliseconds);
    }
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    if (options_.tls && !options_.tls->server_name.empty()) {
      arguments.SetSslTargetNameOverride(options_.tls->server_name);
    }
    if (IsLocal(options_.target)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    channel->grpc = grpc::CreateCustomChannel(options_.target, credentials_, arguments);
    return channel;
  }

  absl::StatusOr<std::unique_ptr<WholeStream>> OpenRun(CallContext& call,
                                                       const Channel& channel) override {
    auto stream = std::make_unique<GrpcStream>(*this, channel, "Run", options_.metadata);
    const absl::Status status = stream->AwaitReplica(call);
    if (status.ok() || stream->cancelled_by_server()) answered_ = true;
    WARPLINE_RETURN_IF_ERROR(status);
    return stream;
  }

  absl::StatusOr<absl::Cord> Unary(CallContext& call, const Channel& channel,
                                   const std::string& method, absl::Cord request) override {
    GrpcStream stream(*this, channel, method, options_.metadata);
    auto reply = stream.Unary(call, std::move(request));
    if (reply.ok() || stream.cancelled_by_server()) answered_ = true;
    return reply;
  }

  bool answered() const override { return answered_; }
  Liveness& liveness() override { return liveness_; }

 private:
  const ClientOptions options_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::atomic<bool> answered_ = false;
  Liveness liveness_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> Transport::Create(const ClientOptions& options) {
  WARPLINE_RETURN_IF_ERROR(CheckMetadata(options.metadata));
  if (!options.tls) {
    return std::make_unique<GrpcTransport>(options, grpc::InsecureChannelCredentials());
  }
  WARPLINE_ASSIGN_OR_RETURN(auto credentials, TlsCredentials(*options.tls));
  return std::make_unique<GrpcTransport>(options, std::move(credentials));
}

}  // namespace warpline::client
