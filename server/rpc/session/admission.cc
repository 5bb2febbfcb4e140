#include "server/rpc/session/admission.h"

#include <utility>

#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

// What a request counts for beyond its tensors: its bookkeeping, and the rest of the read buffer
// that its slices keep alive.
constexpr int64_t kOverheadBytes = int64_t{16} << 10;

}  // namespace

absl::StatusOr<Call::Hold> Admission::Admit(int64_t bytes) {
  bytes += kOverheadBytes;
  WARPLINE_ASSIGN_OR_RETURN(Budget::Lease lease, admitted_.Take(call_.info().connection, bytes));
  return call_.Charge(bytes, std::move(lease));
}

absl::StatusOr<Call::Hold> Admission::AdmitOutsideWindow() {
  WARPLINE_ASSIGN_OR_RETURN(Budget::Lease lease,
                            admitted_.Take(call_.info().connection, kOverheadBytes));
  return call_.Charge(0, std::move(lease));
}

Call::Hold Admission::HoldForReply() { return call_.Charge(kOverheadBytes, {}); }

}  // namespace warpline::server
