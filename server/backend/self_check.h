#ifndef WARPLINE_SERVER_BACKEND_SELF_CHECK_H_
#define WARPLINE_SERVER_BACKEND_SELF_CHECK_H_

#include "absl/status/status.h"
#include "server/backend/backend.h"

namespace warpline::server {

// Each runs one operation's kernels on `stream`, over the shapes and options that select their
// different paths, and compares the values with those from `reference`. It fails on the first
// difference.
absl::Status CheckGemm(Stream& stream, Stream& reference);
absl::Status CheckSample(Stream& stream, Stream& reference);
absl::Status CheckScore(Stream& stream, Stream& reference);
absl::Status CheckTop(Stream& stream, Stream& reference);

// Checks that the screen gives the answers of the same stream's dense path. CheckSample includes
// it.
absl::Status CheckScreen(Stream& stream);

// Writes the same `count` values, from `low` to `low` + `width`, on every call.
void FillForCheck(std::byte* out, int64_t count, DType dtype, float low, float width);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BACKEND_SELF_CHECK_H_
