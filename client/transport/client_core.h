#ifndef WARPLINE_CLIENT_TRANSPORT_CLIENT_CORE_H_
#define WARPLINE_CLIENT_TRANSPORT_CLIENT_CORE_H_

#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/runtime/call_context.h"
#include "client/runtime/fork_guard.h"
#include "client/runtime/workers.h"
#include "client/shared/shared_memory.h"
#include "client/transport/bundler.h"
#include "client/transport/stream_pool.h"
#include "client/transport/transport.h"
#include "warpline/client.h"

namespace warpline::client {

// The replicas that have answered NOT_FOUND during one call. Thread-safe.
class Lacking {
 public:
  void Add(const std::string& replica, absl::Status answer);
  bool Has(const std::string& replica) const;
  // The latest such answer, or OK if there was none.
  absl::Status answer() const;

 private:
  mutable std::mutex mutex_;
  std::set<std::string> replicas_;
  absl::Status answer_;
};

// What the calls of one client share. Thread-safe.
struct ClientCore {
  ClientCore(ClientOptions options, std::unique_ptr<Transport> transport);

  // The options to cut a call by. One whose rows the server uses `in_place`, in shared memory, gets
  // far larger pieces, since the server spreads one request over its lanes by itself.
  const ClientOptions& Cutting(bool in_place) const;

  // Repeats `attempt`, with back-off, while it fails in a way that may pass.
  absl::Status Retry(CallContext& call, absl::FunctionRef<absl::Status()> attempt) const;

  // The same, with a stream for each attempt. A replica that answers NOT_FOUND joins `lacking`, and
  // another is tried; that error is returned once none is left. On success, `attempt` may keep the
  // lease, unless it is `small`: one small request, whose first attempt may travel in a bundle.
  absl::Status RetryOnStream(CallContext& call, Lacking& lacking,
                             absl::FunctionRef<absl::Status(StreamPool::Lease&)> attempt,
                             bool small = false);

  const ForkGuard fork_guard;
  const ClientOptions options;
  const std::unique_ptr<Transport> transport;
  SharedMemory shared;
  StreamPool streams;
  Bundler bundler;
  Workers helpers;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_CLIENT_CORE_H_
