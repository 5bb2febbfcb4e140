// The methods that carry no tensors, as ordinary gRPC services. Each leaves its other methods to
// the Dispatcher.
#ifndef WARPLINE_SERVER_RPC_CONTROL_SERVICES_H_
#define WARPLINE_SERVER_RPC_CONTROL_SERVICES_H_

#include <memory>

#include "server/rpc/services.h"

namespace grpc {
class Service;
}

namespace warpline::server {

std::unique_ptr<grpc::Service> CreateNativeService(Services& services);
std::unique_ptr<grpc::Service> CreateInferenceService(Services& services);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_CONTROL_SERVICES_H_
