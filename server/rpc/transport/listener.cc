#include "server/rpc/transport/listener.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <climits>
#include <future>

#include "absl/strings/str_cat.h"
#include "proto/grpc_setup.h"
#include "server/backend/cpu_backend.h"
#include "server/rpc/control_services.h"
#include "server/rpc/health.h"
#include "server/rpc/transport/acceptor.h"
#include "server/rpc/transport/dispatcher.h"
#include "server/rpc/transport/tls.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

constexpr int kStreamsPerConnection = 256;
// Sockets beyond --max-connections are accepted so that their calls can be told of the limit.
constexpr int kSocketsPerConnection = 4;
constexpr int kControlThreads = 64;
// For the last replies to leave the sockets.
constexpr std::chrono::milliseconds kLinger(250);

int Milliseconds(Seconds time) { return static_cast<int>(time.count() * 1000); }

void SetTransportOptions(const Config& config, grpc::ServerBuilder& builder) {
  const Limits& limits = config.limits;
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes));
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS,
                             Milliseconds(limits.stall_timeout));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kStreamsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, Milliseconds(limits.idle_timeout));
  if (config.connection_age().count() > 0) {
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                               Milliseconds(config.connection_age()));
  }
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
  for (const char* name : kAnswerTimeoutArguments) {
    builder.AddChannelArgument(name, kAnswerTimeoutMilliseconds);
  }
#ifdef GRPC_ARG_SERVER_MAX_PENDING_REQUESTS
  // A current gRPC would cancel part of a burst, before our own limits could say what is wrong. The
  // limits on sockets and on streams bound this queue.
  builder.AddChannelArgument(GRPC_ARG_SERVER_MAX_PENDING_REQUESTS, INT_MAX);
  builder.AddChannelArgument(GRPC_ARG_SERVER_MAX_PENDING_REQUESTS_HARD_LIMIT, INT_MAX);
#endif
  // A few kilobytes could inflate to gigabytes before any limit saw them.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  // Past this, gRPC drops connections. It stops what the other limits cannot see, such as a
  // message that never ends.
  grpc::ResourceQuota quota;
  quota.Resize(limits.max_admitted_bytes + limits.max_receiving * limits.max_message_bytes);
  quota.SetMaxThreads(kControlThreads);
  builder.SetResourceQuota(quota);
}

class GrpcListener : public Listener {
 public:
  explicit GrpcListener(Services& services)
      : services_(services),
        native_(CreateNativeService(services)),
        inference_(CreateInferenceService(services)) {}

  ~GrpcListener() override {
    acceptor_ = nullptr;
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Open(const Config& config, const Address& address) {
    // Never undone: unloading gRPC at exit waits up to 10 s for one of its pollers.
    grpc_init();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    WARPLINE_ASSIGN_OR_RETURN(acceptor_, Acceptor::Listen("--listen", address));
    address_ = acceptor_->address();
    const std::shared_ptr sockets = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        Credentials(config.tls));
    SetTransportOptions(config, builder);
    builder.RegisterService(native_.get());
    builder.RegisterService(inference_.get());
    builder.RegisterService(health_.get());
    dispatcher_ = std::make_unique<Dispatcher>(config, services_, connections_, builder);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::InternalError("gRPC did not start");
    acceptor_->Start(
        kSocketsPerConnection * config.limits.max_connections,
        [this, sockets, listener = acceptor_->descriptor()](int socket) {
          connections_.Add(socket);
          grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection{
              .listener_fd = listener, .fd = socket};
          sockets->HandleNewConnection(&connection);
        });
    dispatcher_->Start(config.rpc_threads > 0 ? config.rpc_threads
                                              : std::clamp(UsableCores(), 2, 16));
    return absl::OkStatus();
  }

  std::string address() const override { return address_; }
  int64_t connections() const override { return dispatcher_->connections(); }
  int64_t streams() const override { return dispatcher_->streams(); }

  void ReportNotServing() override {
    services_.ready = false;
    dispatcher_->Tick();
  }

  bool Drain(Seconds grace) override {
    acceptor_ = nullptr;
    services_.draining = true;
    dispatcher_->Drain();
    const auto deadline =
        std::chrono::system_clock::now() + std::chrono::milliseconds(Milliseconds(grace));
    shutdown_ = std::async(std::launch::async, [this, deadline] { server_->Shutdown(deadline); });
    // gRPC waits for each client to acknowledge, which an idle one may not do for many seconds.
    for (bool quiet = false; !quiet;) {
      const bool was_quiet = streams() == 0;
      if (shutdown_.wait_for(kLinger) == std::future_status::ready) return true;
      quiet = was_quiet && streams() == 0;
    }
    return false;
  }

 private:
  Services& services_;
  const std::unique_ptr<grpc::Service> native_;
  const std::unique_ptr<grpc::Service> inference_;
  const std::unique_ptr<grpc::Service> health_ = CreateHealthService();
  Connections connections_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Dispatcher> dispatcher_;
  std::unique_ptr<Acceptor> acceptor_;
  std::string address_;
  std::future<void> shutdown_;
};

}  // namespace

absl::Status CheckFree(const std::string& flag, const Address& address) {
  return Acceptor::Listen(flag, address).status();
}

absl::StatusOr<Address> CheckListenFlags(const Config& config) {
  WARPLINE_ASSIGN_OR_RETURN(Address address, ResolveAddress("--listen", config.listen));
  if (!address.local && config.tls.client_ca.empty() && !config.insecure) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--listen: other machines can reach ", config.listen,
        ", so it needs mutual TLS (--tls-cert, --tls-key and --tls-client-ca) or --insecure"));
  }
  if (!config.tls.cert.empty()) WARPLINE_RETURN_IF_ERROR(CheckTlsFiles(config.tls));
  WARPLINE_RETURN_IF_ERROR(CheckFree("--listen", address));
  return address;
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const Config& config,
                                                          const Address& address,
                                                          Services& services) {
  auto listener = std::make_unique<GrpcListener>(services);
  WARPLINE_RETURN_IF_ERROR(listener->Open(config, address));
  return listener;
}

}  // namespace warpline::server
