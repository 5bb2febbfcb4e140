#ifndef WARPLINE_SERVER_GPU_REPORT_H_
#define WARPLINE_SERVER_GPU_REPORT_H_

#include "absl/status/status.h"

namespace warpline::server {

// Checks every operation on this GPU, times the core shapes, and prints Markdown to standard
// output. It goes on past a failure where it can, and returns the first.
absl::Status PrintGpuReport(int ordinal, bool use_cublas);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_GPU_REPORT_H_
