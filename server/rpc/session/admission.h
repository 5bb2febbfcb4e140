#ifndef WARPLINE_SERVER_RPC_SESSION_ADMISSION_H_
#define WARPLINE_SERVER_RPC_SESSION_ADMISSION_H_

#include <cstdint>

#include "server/engine/budget.h"
#include "server/rpc/call.h"

namespace warpline::server {

// Counts one call's requests against two limits. --max-admitted-bytes is shared by all callers, and
// refuses a request that does not fit. The call's own window only makes the server stop reading.
// For the call's tasks alone.
class Admission {
 public:
  Admission(Budget& admitted, Call& call) : admitted_(admitted), call_(call) {}

  // For a request of `bytes`, against both limits.
  absl::StatusOr<Call::Hold> Admit(int64_t bytes);

  // For a request that is waiting for more messages. It must leave the window open for them.
  absl::StatusOr<Call::Hold> AdmitOutsideWindow();

  // For a reply to a request that was not admitted, or a caller who never reads could pile them up.
  Call::Hold HoldForReply();

 private:
  Budget& admitted_;
  Call& call_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_SESSION_ADMISSION_H_
