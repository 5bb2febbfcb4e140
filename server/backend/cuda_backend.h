#ifndef WARPLINE_SERVER_BACKEND_CUDA_BACKEND_H_
#define WARPLINE_SERVER_BACKEND_CUDA_BACKEND_H_

#include <functional>
#include <memory>
#include <vector>

#include "server/backend/backend.h"

namespace warpline::server {

struct CudaOptions {
  std::vector<int> devices = {0};  // CUDA ordinals. One may repeat.
  bool use_cublas = true;
  // Called for a device on which cuBLASLt could not start. Our own kernel then serves alone.
  std::function<void(const absl::Status&)> on_no_cublas = [](const absl::Status&) {};
};

// Fails unless the devices are supported and all of one model: bits are promised per model.
absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(const CudaOptions& options);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BACKEND_CUDA_BACKEND_H_
