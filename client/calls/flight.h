#ifndef WARPLINE_CLIENT_CALLS_FLIGHT_H_
#define WARPLINE_CLIENT_CALLS_FLIGHT_H_

#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"
#include "client/calls/run_pieces.h"
#include "client/runtime/async_calls.h"

namespace warpline::client {

using RequestMaker = absl::FunctionRef<absl::StatusOr<Request>(const std::string& weights_id)>;
// Completes the call from its one reply, or returns false.
using ReadReply = std::function<bool(const Reply& reply, double round_trip_us)>;

// A shortcut for a call that is one small request. The request rides a carrier, whose thread reads
// the reply, so the call is never handed from thread to thread. Anything but success is left to the
// ordinary call, with its errors and retries.
//
// Null if no carrier can take it at once, or if `weights` would first have to be provided.
std::shared_ptr<Shortcut> MakeFlight(ClientCore& core, CallContext& call, const Weights& weights,
                                     RequestMaker make, ReadReply read);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_CALLS_FLIGHT_H_
