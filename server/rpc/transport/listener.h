#ifndef WARPLINE_SERVER_RPC_TRANSPORT_LISTENER_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_LISTENER_H_

#include <memory>
#include <string>

#include "server/config.h"
#include "server/rpc/services.h"
#include "server/rpc/transport/address.h"

namespace warpline::server {

// Listens for a moment, so that an address in use is reported before the slow part of starting.
absl::Status CheckFree(const std::string& flag, const Address& address);

// Refuses an address that is in use or that strangers could reach without mutual TLS, and TLS files
// that cannot work.
absl::StatusOr<Address> CheckListenFlags(const Config& config);

// The gRPC port, with both protocols, health and reflection. For one thread.
class Listener {
 public:
  static absl::StatusOr<std::unique_ptr<Listener>> Start(const Config& config,
                                                         const Address& address,
                                                         Services& services);

  // Cancels what is left, and waits for the engine to answer its jobs.
  virtual ~Listener() = default;

  virtual std::string address() const = 0;

  // These three are thread-safe.
  virtual int64_t connections() const = 0;
  virtual int64_t streams() const = 0;
  virtual void ReportNotServing() = 0;

  // Takes no more calls, gives those in progress `grace` to finish, and cancels the rest. Returns
  // false if only idle connections are left. Destroying the listener would wait for those.
  virtual bool Drain(Seconds grace) = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_LISTENER_H_
