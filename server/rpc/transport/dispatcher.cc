#include "server/rpc/transport/dispatcher.h"

#include <grpcpp/server_builder.h>

#include <algorithm>

#include "server/base/quote.h"
#include "server/rpc/health.h"
#include "server/rpc/protocol.h"
#include "server/rpc/session/session.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

// Calls that arrive while nobody waits for one are queued inside gRPC, so a few are enough.
constexpr int kAcceptors = 8;

}  // namespace

Dispatcher::Dispatcher(Services& services, grpc::ServerBuilder& builder)
    : services_(services),
      queue_(builder.AddCompletionQueue()),
      gate_(services.limits.max_receiving),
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
  for (const auto& call : Calls()) call->Tick();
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
    call.reset(new GrpcCall(services_.limits, gate_, spare_pollers_, services_.log),
               [this, entry](GrpcCall* gone) {
                 delete gone;
                 const Lock relock(mutex_);
                 calls_.erase(entry);
                 if (calls_.empty()) changed_.notify_all();
               });
    *entry = call;
  }
  call->Accept(generic_, *queue_, [this, call](bool ok) {
    if (!ok) return;
    call->Post([this, &call = *call] { OnArrival(call); });
    Accept();
  });
}

void Dispatcher::OnArrival(GrpcCall& call) {
  // No limit applies: a busy server is still a healthy one.
  if (auto health = HealthHandler(call.method(), services_, call)) {
    return call.Start(std::move(health), nullptr);
  }
  const Call::Info& info = call.info();
  std::unique_ptr<Protocol> protocol = NativeProtocol(call.method());
  if (protocol == nullptr) protocol = InferenceProtocol(call.method(), services_.catalog.store());
  absl::StatusOr<std::shared_ptr<const void>> admission =
      protocol != nullptr ? Admit(info.connection)
                          : absl::UnimplementedError("there is no method " + Quote(call.method()));
  if (!admission.ok()) {
    services_.Record(info, {.status = admission.status()});
    return call.Finish(admission.status());
  }
  call.Start(std::make_unique<Session>(services_, call, std::move(protocol)),
             *std::move(admission));
}

absl::StatusOr<std::shared_ptr<const void>> Dispatcher::Admit(const std::string& connection) {
  WARPLINE_ASSIGN_OR_RETURN(Budget::Lease stream, streams_.Take(connection, 1));
  const Lock lock(mutex_);
  const int64_t most = services_.limits.max_connections;
  if (!connections_.contains(connection) && std::ssize(connections_) == most) {
    return absl::ResourceExhaustedError(
        absl::StrCat("--max-connections (", most, ") connections have calls open; try again"));
  }
  ++connections_[connection];
  return std::shared_ptr<const void>(this, [this, connection, stream](const void*) {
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
  while (true) {
    {
      Lock lock(mutex_);
      if (!stopping_) changed_.wait_for(lock, period);
      if (stopping_) return;
    }
    Tick();
  }
}

}  // namespace warpline::server
