#ifndef WARPLINE_CLIENT_TRANSPORT_SEAT_H_
#define WARPLINE_CLIENT_TRANSPORT_SEAT_H_

#include <memory>

#include "client/transport/carrier.h"
#include "client/transport/liveness.h"

namespace warpline::client {

// Makes a place on a carrier look like a stream of its own, for a call that waits on its thread.
std::unique_ptr<RunStream> MakeSeat(Carrier::Ticket ticket, Liveness& liveness);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_SEAT_H_
