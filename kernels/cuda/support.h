#ifndef WARPLINE_KERNELS_CUDA_SUPPORT_H_
#define WARPLINE_KERNELS_CUDA_SUPPORT_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace warpline::kernels {

// FAILED_PRECONDITION for a GPU that is too old for the kernels.
inline absl::Status CheckSupported(const cudaDeviceProp& gpu) {
  if (gpu.major >= 8) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(gpu.name, " is too old: it has compute capability ", gpu.major, ".", gpu.minor,
                   ", and Warpline needs 8.0 or later, as an A100, an L4 or an RTX 3060 has"));
}

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_CUDA_SUPPORT_H_
