// The client's use of gRPC. Nothing here has a thread: whoever waits on a stream polls its socket,
// so a small call is not handed from thread to thread.
#ifndef WARPLINE_CLIENT_TRANSPORT_TRANSPORT_H_
#define WARPLINE_CLIENT_TRANSPORT_TRANSPORT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "client/runtime/call_context.h"
#include "client/transport/liveness.h"
#include "client/transport/run_stream.h"
#include "client/transport/sockets.h"
#include "warpline/client.h"

namespace grpc {
class Channel;
}

namespace warpline::client {

// One connection to each replica. Successive streams go to the replicas in turn.
struct ChannelParts {
  // gRPC's shutdown would wait for a write that is stuck.
  ~ChannelParts() { sockets->CutFull(); }

  std::unique_ptr<Sockets> sockets;
  std::shared_ptr<grpc::Channel> grpc;
};
using Channel = std::shared_ptr<const ChannelParts>;

// It must outlive its streams. Thread-safe.
class Transport {
 public:
  static absl::StatusOr<std::unique_ptr<Transport>> Create(const ClientOptions& options);
  virtual ~Transport() = default;

  // It connects on first use.
  virtual Channel NewChannel() const = 0;

  virtual absl::StatusOr<std::unique_ptr<WholeStream>> OpenRun(CallContext& call,
                                                               const Channel& channel) = 0;

  // `method` is a unary method of WarplineService.
  virtual absl::StatusOr<absl::Cord> Unary(CallContext& call, const Channel& channel,
                                           const std::string& method, absl::Cord request) = 0;

  // Whether any replica ever has.
  virtual bool answered() const = 0;

  virtual Liveness& liveness() = 0;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_TRANSPORT_H_
