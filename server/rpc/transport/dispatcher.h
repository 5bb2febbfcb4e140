#ifndef WARPLINE_SERVER_RPC_TRANSPORT_DISPATCHER_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_DISPATCHER_H_

#include <condition_variable>
#include <list>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "server/config.h"
#include "server/engine/budget.h"
#include "server/rpc/services.h"
#include "server/rpc/transport/grpc_call.h"

namespace grpc {
class ServerBuilder;
}

namespace warpline::server {

// Takes the calls that carry tensors, admits them and gives each its handler. Its own threads poll
// a completion queue: those behind gRPC 1.51's callback API sleep for 100 ms after an idle second.
class Dispatcher {
 public:
  Dispatcher(const Config& config, Services& services, const Connections& sockets,
             grpc::ServerBuilder& builder);

  // After the gRPC server has shut down, and the engine has answered every job.
  ~Dispatcher();

  // After the gRPC server has started.
  void Start(int threads);

  // Tells every call that the server is stopping.
  void Drain();

  // Lets every call look at the time and at the server's health, as happens each second anyway.
  void Tick();

  int64_t connections() const;
  int64_t streams() const { return streams_.used(); }

 private:
  void Accept();
  void OnArrival(GrpcCall& call);
  absl::StatusOr<Claim<Dispatcher>> Admit(const GrpcCall& call);
  std::vector<std::shared_ptr<GrpcCall>> Calls() const;
  void Poll(bool spare);
  void TickUntilStopped();
  void RecheckCertificates();

  const Config& config_;
  Services& services_;
  grpc::AsyncGenericService generic_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  ReceiveGate gate_;
  SparePollers spare_pollers_;
  const CallSurroundings surroundings_;
  Budget streams_;

  mutable Mutex mutex_;
  std::condition_variable changed_;
  std::list<std::weak_ptr<GrpcCall>> calls_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int> connections_ ABSL_GUARDED_BY(mutex_);  // To their number of calls.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_DISPATCHER_H_
