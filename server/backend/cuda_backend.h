#ifndef WARPLINE_SERVER_BACKEND_CUDA_BACKEND_H_
#define WARPLINE_SERVER_BACKEND_CUDA_BACKEND_H_

#include <memory>
#include <vector>

#include "server/backend/backend.h"

namespace warpline::server {

struct CudaOptions {
  std::vector<int> devices = {0};  // CUDA ordinals. One may repeat.
  bool use_cublas = true;
};

// Fails unless the devices are all of one model, Hopper or newer: bits are promised per model.
absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(const CudaOptions& options);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BACKEND_CUDA_BACKEND_H_
