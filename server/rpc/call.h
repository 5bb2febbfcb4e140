#ifndef WARPLINE_SERVER_RPC_CALL_H_
#define WARPLINE_SERVER_RPC_CALL_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "server/base/claim.h"
#include "server/base/clock.h"
#include "server/engine/budget.h"

namespace warpline::server {

// What the handlers know of one gRPC call. Whatever its method's kind, a call is a stream of raw
// messages in each direction.
//
// Everything that happens to a call runs as a task, one task at a time, so a handler needs no lock.
// All methods but Post are for those tasks alone.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // Memory that counts against the call's window until the last copy goes, inside a task.
  using Hold = Claim<Call>;

  struct Info {
    std::string connection;
    std::string request_id;   // The caller's, or one of ours.
    std::string traceparent;  // The caller's.
    std::string regions_key;  // The caller's, and secret.
    Clock::time_point deadline;
  };

  struct Tick {
    Clock::time_point now;
    bool reading = false;           // Whether the server is ready for the call's next message.
    bool message_arriving = false;  // Whether a large one is making progress on this connection.
    bool host_sending = false;      // The same, for any connection from the caller's machine.
  };

  class Handler {
   public:
    virtual ~Handler() = default;

    // Whether to read on after the first message.
    virtual bool streams_input() const = 0;

    virtual void OnMessage(const absl::Cord& message) = 0;
    virtual void OnEndOfInput() = 0;
    // The call is over, and nothing more can be sent. When it is cut short, the end of input may
    // come first.
    virtual void OnClosed(bool cut_short) = 0;
    // The call should take no more requests, and end with `reason` once it has answered the rest.
    virtual void OnDrain(const absl::Status& reason) = 0;
    // Whether the call has been of use to others since `time`, though it had no messages.
    virtual bool NeededSince(Clock::time_point /*time*/) const { return false; }
    // Now and then, for timeouts.
    virtual void OnTick(const Tick& tick) = 0;
  };

  virtual ~Call() = default;

  virtual const Info& info() const = 0;

  // If no task is running, this thread runs `task` at once, so a reply costs no hand-off between
  // threads. It never runs another's task.
  virtual void Post(std::function<void()> task) = 0;

  // Has a poller run `task`. A lane with many replies to make uses this, so that several threads
  // make them, and each call's replies leave together.
  virtual void PostToPoller(std::function<void()> task) = 0;

  // `also` is kept as long as the hold.
  virtual Hold Charge(int64_t bytes, Budget::Lease also) = 0;

  // Sends the initial metadata at once. Only before the first Send.
  virtual void Greet(const std::string& key, const std::string& value) = 0;

  // Keeps `hold` until the message has been written.
  virtual void Send(absl::Cord message, Hold hold) = 0;

  // From now on, messages that are waiting to be written may travel as one bundle.
  virtual void AllowBundles() = 0;

  // Ends the call after what has been sent. Later sends and finishes do nothing.
  virtual void Finish(absl::Status status) = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_CALL_H_
