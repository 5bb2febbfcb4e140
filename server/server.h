#ifndef WARPLINE_SERVER_SERVER_H_
#define WARPLINE_SERVER_SERVER_H_

#include <functional>
#include <memory>

#include "server/backend/backend.h"
#include "server/config.h"
#include "server/observe/log.h"

namespace warpline::server {

struct Hardware {
  std::unique_ptr<Backend> backend;
  // If set, the back end's kernels must agree with this one's before the server serves.
  std::unique_ptr<Backend> reference;
};

using OpenHardware = std::function<absl::StatusOr<Hardware>(const Config&, const Log&)>;
// Runs in place of the server for --gpu-report.
using ReportOnGpu = std::function<absl::Status(const Config&)>;

// The whole life of a server process: parses the flags, serves until SIGTERM, SIGINT or the loss of
// a device, and returns the exit code. Call it before any thread is started.
int Serve(int argc, const char* const* argv, const OpenHardware& open_hardware,
          const ReportOnGpu& report_on_gpu = nullptr);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_SERVER_H_
