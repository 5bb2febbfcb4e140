#ifndef WARPLINE_CLIENT_SESSION_H_
#define WARPLINE_CLIENT_SESSION_H_

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/call.h"
#include "client/stream_pool.h"
#include "client/transport.h"
#include "client/workers.h"
#include "warpline/client.h"

namespace warpline::client {

// What the calls of one client share. Thread-safe.
struct Session {
  Session(ClientOptions options, std::unique_ptr<Transport> transport);

  // Repeats `attempt`, with back-off, while it fails in a way that may pass.
  absl::Status Retry(Call& call, absl::FunctionRef<absl::Status()> attempt) const;

  // The same, with a stream to some replica for each attempt.
  absl::Status RetryOnStream(Call& call,
                             absl::FunctionRef<absl::Status(StreamPool::Lease&)> attempt);

  const ClientOptions options;
  const std::unique_ptr<Transport> transport;
  StreamPool streams;
  Workers helpers;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_SESSION_H_
