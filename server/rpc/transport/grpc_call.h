#ifndef WARPLINE_SERVER_RPC_TRANSPORT_GRPC_CALL_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_GRPC_CALL_H_

#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>

#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "server/base/mutex.h"
#include "server/observe/log.h"
#include "server/rpc/call.h"
#include "server/rpc/limits.h"
#include "server/rpc/transport/connections.h"
#include "server/rpc/transport/receive_gate.h"
#include "server/rpc/transport/spare_pollers.h"

namespace warpline::server {

class Dispatcher;

// Every tag on the completion queue is one of these, on the heap. The poller runs and deletes it.
using Completion = std::function<void(bool ok)>;

Call::Info DescribeCall(grpc::ServerContext& context);

// What all calls on the port share. It outlives them.
struct CallSurroundings {
  const Limits& limits;
  const Log& log;
  grpc::ServerCompletionQueue& queue;
  ReceiveGate& gate;
  SparePollers& spare_pollers;
  const Connections& connections;
};

// A Call on gRPC's completion-queue API. Its pending operations keep it alive.
class GrpcCall : public Call {
 public:
  // Says whether the caller may go on.
  using Recheck = std::function<absl::Status(const grpc::AuthContext&)>;

  explicit GrpcCall(const CallSurroundings& around) : around_(around) {}

  // Waits for the next incoming call. `arrived` is told whether one came.
  void Accept(grpc::AsyncGenericService& service, Completion arrived);

  // This, or Finish, follows an arrival, in a task. `admission` is kept for the life of the call.
  void Start(std::unique_ptr<Handler> handler, Claim<Dispatcher> admission);

  // These three post tasks.
  void Drain();
  void CheckTimeouts();
  // Drains the call if it began before `cutoff`, and `recheck` fails.
  void RecheckIfOlder(Clock::time_point cutoff, Recheck recheck);

  const std::string& method() const { return context_.method(); }
  std::shared_ptr<const grpc::AuthContext> tls() const { return context_.auth_context(); }
  const Info& info() const override { return info_; }
  void Post(std::function<void()> task) override;
  void PostToPoller(std::function<void()> task) override;
  Hold Charge(int64_t bytes, Budget::Lease also) override;
  void Greet(const std::string& key, const std::string& value) override;
  void Send(absl::Cord message, Hold hold) override;
  void AllowBundles() override { bundles_ = true; }
  void Finish(absl::Status status) override;

 private:
  struct Task {
    std::function<void()> run;
    bool brief = false;        // So short that running it costs a lane less than waking a poller.
    bool makes_reply = false;  // Replies that are ready wait for this one, to travel with it.
  };

  // A tag that posts `method`.
  Completion* Then(void (GrpcCall::*method)(bool));

  // Returns whether the caller is now the one to run the tasks.
  bool Enqueue(Task task);
  // Returns whether more are waiting. If so, the caller is still the one to run them.
  bool RunNextTask();
  // Whether a task is waiting, and has this property.
  bool NextIs(bool Task::* property);
  // For pollers.
  void RunAllTasks();
  void HandOver();

  void ReadIfWanted();
  void EnterGate();
  void WaitAtGate();
  void OfferAsSmall(bool ok);
  void Read();
  void WriteIfWanted();
  absl::Cord TakeFromOutbox();
  void OnRead(bool ok);
  void OnWritten(bool ok);
  void OnDone(bool ok);
  void OnTick();
  bool MessageArriving();

  const CallSurroundings& around_;
  Claim<Dispatcher> admission_;  // Goes last, after gRPC's own objects.
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Info info_;
  std::shared_ptr<Traffic> traffic_;
  Traffic::Mark mark_at_arrival_;
  grpc::Alarm hand_over_;
  grpc::Alarm gate_timer_;

  Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool running_tasks_ ABSL_GUARDED_BY(mutex_) = false;

  // The rest belongs to the running task.
  int64_t held_bytes_ = 0;
  Clock::time_point started_;
  Clock::time_point last_tick_ = Clock::now();
  Clock::time_point last_active_ = Clock::now();
  std::unique_ptr<Handler> handler_;

  grpc::ByteBuffer incoming_;
  ReceiveGate::Ticket ticket_;
  std::chrono::milliseconds gate_patience_{0};
  std::optional<Clock::time_point> reading_since_;  // Or since the read last made progress.
  ProgressMeter read_progress_;
  Clock::time_point last_noted_;  // When `traffic_` was last told of a message.
  bool input_over_ = false;

  std::deque<std::pair<absl::Cord, Hold>> outbox_;
  bool bundles_ = false;
  std::vector<Hold> written_holds_;
  std::optional<Clock::time_point> writing_since_;  // Likewise.
  ProgressMeter write_progress_;
  std::optional<absl::Status> final_status_;
  bool output_over_ = false;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_GRPC_CALL_H_
