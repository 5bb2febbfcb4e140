#ifndef WARPLINE_KERNELS_PYTHON_NATIVE_CUDA_KERNELS_H_
#define WARPLINE_KERNELS_PYTHON_NATIVE_CUDA_KERNELS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/gemm/cuda.h"
#include "kernels/python/native/cuda_rows.h"
#include "kernels/sampling/cuda.h"
#include "kernels/screen/cuda.h"

namespace warpline::library {

// The kernels of the current device, whose number is `ordinal`. Each is loaded at its first use,
// which may be inside the capture of a CUDA graph. Thread-safe.
absl::StatusOr<std::shared_ptr<kernels::CudaSampler>> SamplerOn(int ordinal);
absl::StatusOr<std::shared_ptr<RowKernels>> RowKernelsOn(int ordinal);
absl::StatusOr<std::shared_ptr<kernels::CudaGemm>> GemmOn(int ordinal);
absl::StatusOr<std::shared_ptr<kernels::CudaScreen>> ScreenOn(int ordinal);

}  // namespace warpline::library

#endif  // WARPLINE_KERNELS_PYTHON_NATIVE_CUDA_KERNELS_H_
