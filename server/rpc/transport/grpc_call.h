#ifndef WARPLINE_SERVER_RPC_TRANSPORT_GRPC_CALL_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_GRPC_CALL_H_

#include <grpcpp/generic/async_generic_service.h>

#include <deque>
#include <optional>
#include <utility>

#include "server/base/mutex.h"
#include "server/observe/log.h"
#include "server/rpc/call.h"
#include "server/rpc/limits.h"
#include "server/rpc/transport/receive_gate.h"
#include "server/rpc/transport/spare_pollers.h"

namespace warpline::server {

// Every tag on the completion queue is one of these, on the heap. The poller runs and deletes it.
using Completion = std::function<void(bool ok)>;

Call::Info DescribeCall(const grpc::ServerContext& context);

// A Call on gRPC's completion-queue API. Its pending operations keep it alive.
class GrpcCall : public Call {
 public:
  GrpcCall(const Limits& limits, ReceiveGate& gate, SparePollers& spare_pollers, const Log& log);

  // Waits for the next incoming call. `arrived` is told whether one came.
  void Accept(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue,
              Completion arrived);

  // This, or Finish, follows an arrival, in a task. `admission` is kept for the life of the call.
  void Start(std::unique_ptr<Handler> handler, std::shared_ptr<const void> admission);

  // These two post tasks.
  void Drain();
  void Tick();

  const std::string& method() const { return context_.method(); }
  const Info& info() const override { return info_; }
  void Post(std::function<void()> task) override;
  Hold Charge(int64_t bytes, std::shared_ptr<const void> also) override;
  void Greet(const std::string& key, const std::string& value) override;
  void Send(absl::Cord message, Hold hold) override;
  void Finish(absl::Status status) override;

 private:
  // A tag that posts `method`.
  Completion* Then(void (GrpcCall::*method)(bool));

  void ReadIfWanted();
  void Read();
  void WriteIfWanted();
  void OnRead(bool ok);
  void OnWritten(bool ok);
  void OnDone(bool ok);
  void CheckTimeouts();

  const Limits& limits_;
  ReceiveGate& gate_;
  SparePollers& spare_pollers_;
  const Log& log_;
  std::shared_ptr<const void> admission_;  // Goes last, after gRPC's own objects.
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Info info_;

  Mutex mutex_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool running_tasks_ ABSL_GUARDED_BY(mutex_) = false;

  // The rest belongs to the running task.
  int64_t held_bytes_ = 0;
  Clock::time_point last_active_ = Clock::now();
  std::unique_ptr<Handler> handler_;

  grpc::ByteBuffer incoming_;
  ReceiveGate::Ticket ticket_;
  std::optional<Clock::time_point> reading_since_;
  bool input_over_ = false;

  std::deque<std::pair<absl::Cord, Hold>> outbox_;
  Hold written_hold_;
  std::optional<Clock::time_point> writing_since_;
  std::optional<absl::Status> final_status_;
  bool output_over_ = false;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_GRPC_CALL_H_
