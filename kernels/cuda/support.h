#ifndef WARPLINE_KERNELS_CUDA_SUPPORT_H_
#define WARPLINE_KERNELS_CUDA_SUPPORT_H_

#include <cuda_runtime_api.h>

#include <cstddef>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace warpline::kernels {

// FAILED_PRECONDITION for a GPU that cannot run the kernels.
inline absl::Status CheckSupported(const cudaDeviceProp& gpu) {
  // Consumer cards have the instructions, but too little shared memory.
  if (gpu.major >= 9 && gpu.sharedMemPerBlockOptin >= size_t{128} << 10) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(gpu.name, " has compute capability ", gpu.major, ".", gpu.minor,
                   "; Warpline needs 9.x or 10.x, such as an H100 or a B200"));
}

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_CUDA_SUPPORT_H_
