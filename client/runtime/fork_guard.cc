#include "client/runtime/fork_guard.h"

#include <pthread.h>

#include <atomic>

namespace warpline::client {
namespace {

// Global, as gRPC's state is.
std::atomic<int> guards = 0;
std::atomic<bool> forked = false;

}  // namespace

ForkGuard::ForkGuard() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { forked = guards > 0; });
  ++guards;
}

ForkGuard::~ForkGuard() { --guards; }

bool ForkGuard::Forked() { return forked; }

absl::Status ForkGuard::Check() {
  if (!Forked()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was made by fork() while a Warpline client existed, and gRPC does not survive "
      "that; fork before creating any client, or call exec");
}

}  // namespace warpline::client
