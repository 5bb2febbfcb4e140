#ifndef WARPLINE_SERVER_RPC_SESSION_SESSION_H_
#define WARPLINE_SERVER_RPC_SESSION_SESSION_H_

#include <deque>
#include <map>
#include <memory>
#include <string>

#include "server/ops/upload.h"
#include "server/rpc/call.h"
#include "server/rpc/protocol.h"
#include "server/rpc/services.h"

namespace warpline::server {

// The requests of one call, from admission to last reply, whatever the wire protocol. Owned by the
// call, and used only in its tasks.
class Session : public Call::Handler {
 public:
  Session(Services& services, Call& call, std::unique_ptr<Protocol> protocol);

  bool streams_input() const override { return protocol_->flow() != Protocol::Flow::kOneRequest; }
  void OnMessage(const absl::Cord& message) override;
  void OnEndOfInput() override;
  void OnClosed(bool cut_short) override;
  void OnDrain() override;
  void OnTick(Clock::time_point now, bool reading) override;

 private:
  struct Step {
    std::shared_ptr<Job> job;
    Call::Hold hold;  // For the message that the job reads.
  };

  // A request that has not had its last reply.
  struct Entry {
    uint64_t tag = 0;
    Outcome outcome;
    Clock::time_point arrival = Clock::now();
    Clock::time_point last_progress = arrival;
    Clock::time_point deadline;
    Call::Hold hold;
    std::deque<Step> steps;
    bool running = false;  // Whether the first step is with the engine.
    std::function<absl::StatusOr<Reply>()> finish;
    std::unique_ptr<Upload> upload;
    bool awaits_pieces = false;
  };

  void Begin(const Request& request, int64_t wire_bytes);
  absl::StatusOr<Work> Plan(Entry& entry, const Request& request, int64_t wire_bytes);
  absl::StatusOr<Work> CreateTemporary(const v1::TensorHeader& header);
  absl::StatusOr<Work> DropTemporary(const std::string& id);
  absl::Status AddPiece(Entry& entry, const Request& request, int64_t wire_bytes);
  absl::StatusOr<Call::Hold> Admit(int64_t bytes);

  // These may end the entry.
  void Advance(Entry& entry);
  void Fail(Entry& entry, const absl::Status& status);
  void OnJobDone(Entry& entry, const absl::Status& status, const Timing& timing);
  void Complete(Entry& entry);
  void ForEachEntry(absl::FunctionRef<void(Entry&)> visit);

  void Answer(uint64_t tag, Reply reply, Call::Hold hold);
  void End(const absl::Status& status);
  void FinishIfIdle();

  Services& services_;
  Call& call_;
  const std::unique_ptr<Protocol> protocol_;
  std::map<uint64_t, Entry> entries_;
  std::deque<uint64_t> broken_uploads_;  // Recent tags whose remaining pieces are dropped.
  std::map<std::string, std::shared_ptr<Temporary>> temporaries_;
  Clock::time_point reading_since_ = Clock::now();
  absl::Status end_status_;
  bool had_message_ = false;
  bool input_over_ = false;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_SESSION_SESSION_H_
