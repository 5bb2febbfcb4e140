#ifndef WARPLINE_CLIENT_RUNTIME_FORK_GUARD_H_
#define WARPLINE_CLIENT_RUNTIME_FORK_GUARD_H_

#include "absl/status/status.h"

namespace warpline::client {

// Lives as long as a client's use of gRPC. A child of fork() has none of gRPC's threads and shares
// its sockets with the parent, so it can neither use nor destroy a client, nor make a new one.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ~ForkGuard();

  // Whether this process was forked while a guard existed.
  static bool Forked();
  // FAILED_PRECONDITION, naming fork, if so.
  static absl::Status Check();
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_RUNTIME_FORK_GUARD_H_
