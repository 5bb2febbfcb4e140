#include "client/transport/transport.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <atomic>
#include <bitset>
#include <cerrno>
#include <fstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/grpc_bridge.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

using Metadata = std::map<std::string, std::string>;

constexpr absl::Duration kOpenTimeout = absl::Seconds(5);
constexpr unsigned kCertificateRefreshSeconds = 1;

class GrpcStream final : public RunStream {
 public:
  GrpcStream(const Channel& channel, const std::string& method, const Metadata& metadata) {
    for (const auto& [key, value] : metadata) context_.AddMetadata(key, value);
    rpc_ = grpc::GenericStub(channel).PrepareCall(
        &context_, "/warpline.v1.WarplineService/" + method, &queue_);
    rpc_->StartCall(Begin(kWrite));
  }

  ~GrpcStream() override {
    context_.TryCancel();
    while (pending_.any()) Poll(absl::InfiniteFuture());
    queue_.Shutdown();
  }

  absl::Status AwaitReplica(CallContext& call) {
    const absl::Time give_up = absl::Now() + kOpenTimeout;
    WARPLINE_RETURN_IF_ERROR(Await(call, kWrite, give_up));
    rpc_->ReadInitialMetadata(Begin(kRead));
    WARPLINE_RETURN_IF_ERROR(Await(call, kRead, give_up));
    const auto& metadata = context_.GetServerInitialMetadata();
    const auto found = metadata.find("warpline-replica");
    if (found == metadata.end()) return Ended(call, give_up);
    replica_.assign(found->second.data(), found->second.size());
    return absl::OkStatus();
  }

  absl::StatusOr<absl::Cord> Unary(CallContext& call, absl::Cord request) {
    WARPLINE_RETURN_IF_ERROR(Await(call, kWrite, absl::Now() + kOpenTimeout));
    rpc_->WriteLast(ToByteBuffer(std::move(request)), {}, Begin(kWrite));
    WARPLINE_RETURN_IF_ERROR(Await(call, kWrite));
    WARPLINE_ASSIGN_OR_RETURN(absl::Cord reply, Receive(call));
    rpc_->Finish(&status_, Begin(kFinish));
    WARPLINE_RETURN_IF_ERROR(Await(call, kFinish));
    return reply;
  }

  // gRPC does this to a call that arrives as its server stops, which shows that one was there.
  bool cancelled_by_server() const { return cancelled_by_server_; }

  const std::string& replica() const override { return replica_; }
  bool readable() const override { return reading_ && !pending_[kRead]; }

  absl::Status Send(CallContext& call, absl::Cord message) override {
    StartReading();
    rpc_->Write(ToByteBuffer(std::move(message)), Begin(kWrite));
    return Await(call, kWrite);
  }

  absl::StatusOr<absl::Cord> Receive(CallContext& call) override {
    StartReading();
    WARPLINE_RETURN_IF_ERROR(Await(call, kRead));
    reading_ = false;
    absl::Cord message = ToCord(incoming_);
    incoming_.Clear();
    return message;
  }

 private:
  enum Operation { kWrite, kRead, kFinish, kOperations };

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
    *static_cast<bool*>(tag) = ok;
    pending_[static_cast<bool*>(tag) - succeeded_] = false;
    return true;
  }

  absl::Status Complete(CallContext& call, Operation operation, absl::Time give_up) {
    {
      const CallContext::Watch watch(call, [this] { context_.TryCancel(); });
      while (pending_[operation] && call.status().ok() && absl::Now() < give_up) {
        Poll(std::min(call.deadline(), give_up));
      }
    }
    WARPLINE_RETURN_IF_ERROR(call.status());
    if (!pending_[operation]) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("no answer within ", absl::FormatDuration(kOpenTimeout)));
  }

  absl::Status Await(CallContext& call, Operation operation,
                     absl::Time give_up = absl::InfiniteFuture()) {
    WARPLINE_RETURN_IF_ERROR(Complete(call, operation, give_up));
    return succeeded_[operation] ? absl::OkStatus() : Ended(call, give_up);
  }

  // Why the stream is over.
  absl::Status Ended(CallContext& call, absl::Time give_up) {
    rpc_->Finish(&status_, Begin(kFinish));
    WARPLINE_RETURN_IF_ERROR(Complete(call, kFinish, give_up));
    cancelled_by_server_ = status_.error_code() == grpc::CANCELLED;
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

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> rpc_;
  std::bitset<kOperations> pending_;
  bool succeeded_[kOperations] = {};
  bool reading_ = false;  // A read has begun whose message Receive has not returned.
  grpc::ByteBuffer incoming_;
  grpc::Status status_;
  bool cancelled_by_server_ = false;
  std::string replica_;
};

// gRPC only logs a bad path, and then waits for the file to appear.
absl::Status CheckPem(const char* option, const std::string& path) {
  if (path.empty()) return absl::OkStatus();
  std::ifstream file(path);
  if (!file) return absl::ErrnoToStatus(errno, absl::StrCat(option, ": cannot read ", path));
  for (std::string line; std::getline(file, line);) {
    if (absl::StartsWith(line, "-----BEGIN ")) return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(option, ": ", path, " is not a PEM file"));
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(const TlsOptions& tls) {
  if (tls.cert.empty() != tls.key.empty()) {
    return absl::InvalidArgumentError("tls: a certificate and its key go together");
  }
  WARPLINE_RETURN_IF_ERROR(CheckPem("tls ca", tls.ca));
  WARPLINE_RETURN_IF_ERROR(CheckPem("tls cert", tls.cert));
  WARPLINE_RETURN_IF_ERROR(CheckPem("tls key", tls.key));
  if (tls.ca.empty() && tls.cert.empty()) return grpc::SslCredentials({});
  grpc::experimental::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          tls.key, tls.cert, tls.ca, kCertificateRefreshSeconds));
  if (!tls.ca.empty()) options.watch_root_certs();
  if (!tls.cert.empty()) options.watch_identity_key_cert_pairs();
  return grpc::experimental::TlsCredentials(options);
}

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
    grpc::ChannelArguments arguments;
    arguments.SetLoadBalancingPolicyName("round_robin");
    arguments.SetMaxReceiveMessageSize(-1);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    // gRPC's own retries would keep references to the caller's memory.
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
    arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2'000);
    arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 5'000);
    // Between calls, gRPC reads the answer to a ping only every 5 s.
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 15'000);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    if (options_.tls && !options_.tls->server_name.empty()) {
      arguments.SetSslTargetNameOverride(options_.tls->server_name);
    }
    return grpc::CreateCustomChannel(options_.target, credentials_, arguments);
  }

  absl::StatusOr<std::unique_ptr<RunStream>> OpenRun(CallContext& call,
                                                     const Channel& channel) override {
    auto stream = std::make_unique<GrpcStream>(channel, "Run", options_.metadata);
    const absl::Status status = stream->AwaitReplica(call);
    if (status.ok() || stream->cancelled_by_server()) answered_ = true;
    WARPLINE_RETURN_IF_ERROR(status);
    return stream;
  }

  absl::StatusOr<absl::Cord> Unary(CallContext& call, const Channel& channel,
                                   const std::string& method, absl::Cord request) override {
    GrpcStream stream(channel, method, options_.metadata);
    auto reply = stream.Unary(call, std::move(request));
    if (reply.ok() || stream.cancelled_by_server()) answered_ = true;
    return reply;
  }

  bool answered() const override { return answered_; }

 private:
  const ClientOptions options_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::atomic<bool> answered_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> Transport::Create(const ClientOptions& options) {
  WARPLINE_RETURN_IF_ERROR(CheckMetadata(options.metadata));
  if (!options.tls) {
    return std::make_unique<GrpcTransport>(options, grpc::InsecureChannelCredentials());
  }
  WARPLINE_ASSIGN_OR_RETURN(auto credentials, Credentials(*options.tls));
  return std::make_unique<GrpcTransport>(options, std::move(credentials));
}

}  // namespace warpline::client
