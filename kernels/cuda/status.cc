#include "kernels/cuda/status.h"

#include "absl/strings/str_cat.h"

namespace warpline::kernels {

absl::Status CudaStatus(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return absl::OkStatus();
  // Left in place, the error would be blamed on this thread's next launch.
  cudaGetLastError();
  if (error == cudaErrorNoKernelImageForDevice) {
    return absl::FailedPreconditionError(
        "this build has no code for this GPU; add its compute capability to CMake's "
        "WARPLINE_CUDA_ARCHITECTURES, such as 86 for 8.6");
  }
  const absl::string_view text = call;
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat(text.substr(0, text.find('(')), ": ", cudaGetErrorString(error))};
}

}  // namespace warpline::kernels
