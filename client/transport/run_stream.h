#ifndef WARPLINE_CLIENT_TRANSPORT_RUN_STREAM_H_
#define WARPLINE_CLIENT_TRANSPORT_RUN_STREAM_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "client/runtime/call_context.h"

namespace warpline::client {

// A Run stream, for one thread at a time. It is of no use after an error, and closes when
// destroyed. A broken connection is UNAVAILABLE, however it came to be noticed.
class RunStream {
 public:
  virtual ~RunStream() = default;

  virtual const std::string& replica() const = 0;
  // The address that it leads to.
  virtual const std::string& peer() const = 0;

  // The tag that requests on it must have.
  virtual uint64_t tag() const { return 1; }

  virtual absl::Status Send(CallContext& call, absl::Cord message) = 0;
  // One reply, even if it came in a bundle.
  virtual absl::StatusOr<absl::Cord> Receive(CallContext& call) = 0;

  // Whether a reply, or the end of the stream, came during a Send.
  virtual bool readable() const = 0;
};

// A Run stream itself, as opposed to one call's seat on it.
class WholeStream : public RunStream {
 public:
  // Gives the next message to send, which is empty if there is none for now. Nothing means stop.
  using Source = absl::FunctionRef<std::optional<absl::Cord>()>;

  // As Receive, but it meanwhile sends whatever `source` has. Gives nothing if that says to stop.
  virtual absl::StatusOr<std::optional<absl::Cord>> ReceiveWhileSending(CallContext& call,
                                                                        Source source) = 0;

  // Has that ask its source again. Any thread may call this.
  virtual void Wake() = 0;
};

// Records on an error that the server said the request may succeed later.
inline constexpr char kRetryablePayload[] = "warpline/retryable";
inline absl::Status MarkRetryable(absl::Status status) {
  status.SetPayload(kRetryablePayload, absl::Cord());
  return status;
}
inline bool IsMarkedRetryable(const absl::Status& status) {
  return status.GetPayload(kRetryablePayload).has_value();
}

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_RUN_STREAM_H_
