#ifndef WARPLINE_CLIENT_TRANSPORT_RUN_STREAM_H_
#define WARPLINE_CLIENT_TRANSPORT_RUN_STREAM_H_

#include <string>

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

  virtual absl::Status Send(CallContext& call, absl::Cord message) = 0;
  virtual absl::StatusOr<absl::Cord> Receive(CallContext& call) = 0;

  // Whether a reply, or the end of the stream, came during a Send.
  virtual bool readable() const = 0;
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
