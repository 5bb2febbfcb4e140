#ifndef WARPLINE_KERNELS_CUDA_STATUS_H_
#define WARPLINE_KERNELS_CUDA_STATUS_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "tensor/status_macros.h"

namespace warpline::kernels {

// RESOURCE_EXHAUSTED when memory ran out, which the context survives; FAILED_PRECONDITION when the
// build has no code for the GPU; INTERNAL for other errors.
absl::Status CudaStatus(cudaError_t error, const char* call);

}  // namespace warpline::kernels

#define WARPLINE_RETURN_IF_CUDA_ERROR(...) \
  WARPLINE_RETURN_IF_ERROR(::warpline::kernels::CudaStatus((__VA_ARGS__), #__VA_ARGS__))

#endif  // WARPLINE_KERNELS_CUDA_STATUS_H_
