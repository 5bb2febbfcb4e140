#ifndef WARPLINE_CLIENT_TRANSPORT_CLIENT_CORE_H_
#define WARPLINE_CLIENT_TRANSPORT_CLIENT_CORE_H_

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/runtime/call_context.h"
#include "client/runtime/workers.h"
#include "client/transport/stream_pool.h"
#include "client/transport/transport.h"
#include "warpline/client.h"

namespace warpline::client {

// What the calls of one client share. Thread-safe.
struct ClientCore {
  ClientCore(ClientOptions options, std::unique_ptr<Transport> transport);

  // Repeats `attempt`, with back-off, while it fails in a way that may pass.
  absl::Status Retry(CallContext& call, absl::FunctionRef<absl::Status()> attempt) const;

  // The same, with a stream to some replica for each attempt.
  absl::Status RetryOnStream(CallContext& call,
                             absl::FunctionRef<absl::Status(StreamPool::Lease&)> attempt);

  const ClientOptions options;
  const std::unique_ptr<Transport> transport;
  StreamPool streams;
  Workers helpers;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_CLIENT_CORE_H_
