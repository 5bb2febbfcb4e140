#ifndef WARPLINE_SERVER_BACKEND_SELF_CHECK_H_
#define WARPLINE_SERVER_BACKEND_SELF_CHECK_H_

#include "absl/status/status.h"
#include "server/backend/backend.h"

namespace warpline::server {

// Runs both kernels on `stream`, over the shapes and options that select their different paths,
// and compares the values with those from `reference`. Fails on the first difference.
absl::Status CheckKernels(Stream& stream, Stream& reference);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BACKEND_SELF_CHECK_H_
