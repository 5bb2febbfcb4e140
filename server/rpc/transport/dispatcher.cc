#include "server/rpc/transport/dispatcher.h"

#include <grpcpp/server_builder.h>

#include <algorithm>

#include "server/base/errors.h"
#include "server/base/quote.h"
#include "server/rpc/health.h"
#include "server/rpc/protocol.h"
#include "server/rpc/session/session.h"
#include "server/rpc/transport/tls.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

// Calls that arrive while nobody waits for one are queued inside gRPC, so a few are enough.
constexpr int kAcceptors = 8;

}  // namespace

Dispatcher::Dispatcher(const Config& config, Services& services, const Connections& sockets,
                       grpc::ServerBuilder& builder)
    : config_(config),
      services_(services),
      queue_(builder.AddCompletionQueue()),
      gate_(services.limits.max_receiving),
      surroundings_{services.limits, services.log, *queue_, gate_, spare_pollers_, sockets},
      streams_(services.limits.max_streams, "--max-streams", "streams") {
  builder.RegisterAsyncGenericService(&generic_);
}

Dispatcher::~Dispatcher() {
  {
    // Until the last call is gone, one might start an operation, which a closed queue forbids.
    Lock lock(mutex_);
    while (!calls_.empty()) changed_.wait(lock);
    stopping_ = true;
    changed_.notify_all();
  }
  queue_->Shutdown();
  for (std::thread& thread : threads_) thread.join();
  Poll(/*spare=*/false);
}

void Dispatcher::Start(int threads) {
  for (int i = 0; i < kAcceptors; ++i) Accept();
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this, i] { Poll(/*spare=*/i > 0); });
  threads_.emplace_back([this] { TickUntilStopped(); });
}

void Dispatcher::Drain() {
  for (const auto& call : Calls()) call->Drain();
}

void Dispatcher::Tick() {
  for (const auto& call : Calls()) call->CheckTimeouts();
}

int64_t Dispatcher::connections() const {
  const Lock lock(mutex_);
  return std::ssize(connections_);
}

void Dispatcher::Accept() {
  std::shared_ptr<GrpcCall> call;
  {
    const Lock lock(mutex_);
    const auto entry = calls_.emplace(calls_.end());
    call.reset(new GrpcCall(surroundings_), [this, entry](GrpcCall* gone) {
      delete gone;
      const Lock relock(mutex_);
      calls_.erase(entry);
      if (calls_.empty()) changed_.notify_all();
    });
    *entry = call;
  }
  call->Accept(generic_, [this, call](bool ok) {
    if (!ok) return;
    call->Post([this, &call = *call] { OnArrival(call); });
    Accept();
  });
}

void Dispatcher::OnArrival(GrpcCall& call) {
  // No limit applies: a busy server is still a healthy one.
  if (auto health = HealthHandler(call.method(), services_, call)) {
    return call.Start(std::move(health), {});
  }
  const Call::Info& info = call.info();
  std::unique_ptr<Protocol> protocol = NativeProtocol(call.method());
  if (protocol == nullptr) protocol = InferenceProtocol(call.method(), services_.catalog.store());
  absl::StatusOr<Claim<Dispatcher>> admission =
      protocol != nullptr ? Admit(call)
                          : absl::UnimplementedError("there is no method " + Quote(call.method()));
  if (!admission.ok()) {
    services_.Record(info, {.status = admission.status()});
    return call.Finish(admission.status());
  }
  call.Start(std::make_unique<Session>(services_, call, std::move(protocol)),
             *std::move(admission));
}

absl::StatusOr<Claim<Dispatcher>> Dispatcher::Admit(const GrpcCall& call) {
  // A client could resume one session after another, long past the end of its certificate.
  if (!config_.tls.client_ca.empty() && IsResumed(*call.tls())) {
    WARPLINE_RETURN_IF_ERROR(RecheckClient(*call.tls(), config_.tls.client_ca));
  }
  const std::string& connection = call.info().connection;
  WARPLINE_ASSIGN_OR_RETURN(Budget::Lease stream, streams_.Take(connection, 1));
  const Lock lock(mutex_);
  const int64_t most = services_.limits.max_connections;
  if (!connections_.contains(connection) && std::ssize(connections_) == most) {
    return Retryable(absl::ResourceExhaustedError(
        absl::StrCat("--max-connections (", most, ") connections have calls open")));
  }
  ++connections_[connection];
  return Claim<Dispatcher>([this, connection, stream] {
    const Lock relock(mutex_);
    if (--connections_[connection] == 0) connections_.erase(connection);
  });
}

std::vector<std::shared_ptr<GrpcCall>> Dispatcher::Calls() const {
  std::vector<std::shared_ptr<GrpcCall>> alive;
  const Lock lock(mutex_);
  for (const auto& weak : calls_) {
    if (auto call = weak.lock()) alive.push_back(std::move(call));
  }
  return alive;
}

void Dispatcher::Poll(bool spare) {
  void* tag = nullptr;
  bool ok = false;
  while (queue_->Next(&tag, &ok)) {
    (*std::unique_ptr<Completion>(static_cast<Completion*>(tag)))(ok);
    if (spare) spare_pollers_.RestWhileUnneeded();
  }
}

void Dispatcher::TickUntilStopped() {
  const Seconds period =
      std::min({Seconds(4), services_.limits.stall_timeout, services_.limits.idle_timeout}) / 4;
  const Seconds age = config_.connection_age();
  const Seconds recheck_period = age.count() > 0 ? std::min(age / 8, Seconds(30)) : Seconds(30);
  Clock::time_point rechecked = Clock::now();
  while (true) {
    {
      Lock lock(mutex_);
      if (!stopping_) changed_.wait_for(lock, period);
      if (stopping_) return;
    }
    Tick();
    if (!config_.tls.cert.empty() && Clock::now() - rechecked > recheck_period) {
      rechecked = Clock::now();
      RecheckCertificates();
    }
  }
}

// TLS checks a certificate only when a connection opens. --max-connection-age sends new calls to a
// new connection, but lets open ones run on. So those are checked here, once they are older than
// their connection can have been, and a client with a renewed certificate can simply reconnect.
void Dispatcher::RecheckCertificates() {
  if (const absl::Status status = CheckTlsFiles(config_.tls); !status.ok()) {
    services_.log.Write(Log::Level::kError, "TLS files cannot be used",
                        {{"error", std::string(status.message())}});
  }
  const Seconds age = config_.connection_age();
  if (config_.tls.client_ca.empty() || age.count() == 0) return;
  // gRPC adds up to a tenth to each connection's age.
  const auto cutoff = Clock::now() - std::chrono::duration_cast<Clock::duration>(age * 1.125);
  for (const auto& call : Calls()) {
    call->RecheckIfOlder(cutoff, [this](const grpc::AuthContext& connection) {
      return RecheckClient(connection, config_.tls.client_ca);
    });
  }
}

}  // namespace warpline::server
