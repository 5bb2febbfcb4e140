#include "server/backend/cpu_backend.h"
#include "server/backend/gpu_presence.h"
#include "server/server.h"
#include "tensor/status_macros.h"

#ifdef WARPLINE_CUDA
#include "server/backend/cuda_backend.h"
#include "server/gpu_report.h"
#endif

namespace warpline::server {
namespace {

absl::StatusOr<Hardware> Open(const Config& config, const Log& log) {
  if (config.backend == "cpu" || (config.backend == "auto" && !HasNvidiaGpu())) {
    if (config.backend == "auto") {
      log.Write(Log::Level::kWarning, "this machine has no NVIDIA GPU: serving from the CPU");
    }
    return Hardware{CreateCpuBackend(config.devices.size())};
  }
#ifdef WARPLINE_CUDA
  const auto warn = [&log](const absl::Status& status) {
    log.Write(Log::Level::kWarning, "serving without cuBLASLt: large GEMMs will be slower",
              {{"error", std::string(status.message())}});
  };
  WARPLINE_ASSIGN_OR_RETURN(auto backend,
                            CreateCudaBackend({config.devices, !config.no_cublas, warn}));
  return Hardware{std::move(backend), CreateCpuBackend()};
#else
  return absl::FailedPreconditionError(
      "this server was built without CUDA; rebuild with the CUDA 13 toolkit to use the GPU, or "
      "pass --backend cpu");
#endif
}

absl::Status Report([[maybe_unused]] const Config& config) {
#ifdef WARPLINE_CUDA
  if (config.backend == "cpu") {
    return absl::InvalidArgumentError(
        "--gpu-report needs a GPU; to check the CPU back end, start a server and run `warpline "
        "verify`");
  }
  return PrintGpuReport(config.devices.front(), !config.no_cublas);
#else
  return absl::FailedPreconditionError("this server was built without CUDA");
#endif
}

}  // namespace
}  // namespace warpline::server

int main(int argc, char** argv) {
  return warpline::server::Serve(argc, argv, warpline::server::Open, warpline::server::Report);
}
