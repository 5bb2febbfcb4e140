// grpc.health.v1, answered by the Dispatcher's threads. gRPC's own implementation starts threads
// that take over the polling of every socket, and so add a hand-off to every request.
#ifndef WARPLINE_SERVER_RPC_HEALTH_H_
#define WARPLINE_SERVER_RPC_HEALTH_H_

#include <memory>
#include <string>

#include "server/rpc/call.h"
#include "server/rpc/services.h"

namespace grpc {
class Service;
}

namespace warpline::server {

// Only lists the methods, for reflection.
std::unique_ptr<grpc::Service> CreateHealthService();

// Null unless `method` is a health check. A watcher learns of a change at its next tick.
std::unique_ptr<Call::Handler> HealthHandler(const std::string& method, const Services& services,
                                             Call& call);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_HEALTH_H_
