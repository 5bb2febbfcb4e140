#ifndef WARPLINE_SERVER_RPC_SESSION_SESSION_H_
#define WARPLINE_SERVER_RPC_SESSION_SESSION_H_

#include <map>
#include <memory>

#include "server/rpc/call.h"
#include "server/rpc/protocol.h"
#include "server/rpc/services.h"
#include "server/rpc/session/admission.h"
#include "server/rpc/session/open_request.h"
#include "server/rpc/session/silence.h"
#include "server/rpc/session/uploads.h"
#include "server/store/stream_weights.h"

namespace warpline::server {

// The requests of one call, whatever the wire protocol. It gives each message to its operation,
// and each reply to the protocol. Owned by the call, and used only in its tasks.
class Session : public Call::Handler {
 public:
  Session(Services& services, Call& call, std::unique_ptr<Protocol> protocol);

  bool streams_input() const override { return protocol_->flow() != Protocol::Flow::kOneRequest; }
  void OnMessage(const absl::Cord& message) override;
  void OnEndOfInput() override;
  void OnClosed(bool cut_short) override;
  void OnDrain(const absl::Status& reason) override;
  bool NeededSince(Clock::time_point time) const override {
    return stream_weights_.UsedSince(time);
  }
  void OnTick(const Call::Tick& tick) override;

 private:
  void OnBundle(const absl::Cord& bundle);
  void OnRequest(const absl::Cord& message, bool bundled);
  void Begin(const Request& request);
  absl::StatusOr<Work> Plan(const Operation* operation, const Request& request, OpenRequest& open);
  void OnOver(OpenRequest& open, bool upload, Reply reply, const Outcome& outcome);
  void Answer(uint64_t tag, Reply reply, Call::Hold hold);
  // For an error that belongs to no one request.
  void EndCall(const absl::Status& error);
  void FinishIfIdle();

  Services& services_;
  Call& call_;
  const std::unique_ptr<Protocol> protocol_;
  Admission admission_;
  std::map<uint64_t, OpenRequest> requests_;  // By tag.
  Uploads uploads_;
  StreamWeights stream_weights_;
  SilenceTimer upload_silence_;
  // Other connections write a temporary too, so it has a timer of its own.
  SilenceTimer temporary_silence_;
  absl::Status call_error_;
  absl::Status draining_;  // Once set, new requests get this.
  bool had_message_ = false;
  bool input_over_ = false;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_SESSION_SESSION_H_
