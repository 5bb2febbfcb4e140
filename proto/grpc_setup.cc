#include "proto/grpc_setup.h"

#include <grpcpp/version_info.h>

#include <cstdlib>

#include "absl/synchronization/mutex.h"

// From this release on, gRPC logs through Abseil.
#if GRPC_CPP_VERSION_MAJOR > 1 || GRPC_CPP_VERSION_MINOR >= 65
#define WARPLINE_ABSEIL_LOG
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#endif

namespace warpline {

void TuneGrpcForProgram() {
  // Debian builds Abseil with this on, which puts one global lock under all of gRPC's.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#ifdef WARPLINE_ABSEIL_LOG
  // Until this, Abseil prints a warning about itself, and gRPC's notes as well as its errors.
  absl::InitializeLog();
  if (std::getenv("GRPC_VERBOSITY") != nullptr) {
    absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  }
#endif
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR == 83
  // EventEngine reads sockets on threads of its own, and the hand-overs make a small call three
  // times as slow. These names change from one release to the next, so they are given only to the
  // release that the image pins. The user's own GRPC_EXPERIMENTS wins.
  setenv("GRPC_EXPERIMENTS",
         "-event_engine_listener,-event_engine_client,-event_engine_callback_cq,-event_engine_dns,"
         "-event_engine_for_all_other_endpoints",
         /*replace=*/0);
#endif
}

}  // namespace warpline
