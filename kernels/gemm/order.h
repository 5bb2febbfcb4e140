#ifndef WARPLINE_KERNELS_GEMM_ORDER_H_
#define WARPLINE_KERNELS_GEMM_ORDER_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <mutex>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/owners.h"
#include "kernels/cuda/status.h"

namespace warpline::kernels {

// On compute capability 10.x and 11.x, cuBLAS from 12.8 up to 13.2 can return wrong results while
// another kernel uses tensor memory (NVIDIA 5807900). The version is cublasLtGetVersion's.
constexpr bool GemmsMustTakeTurns(int compute_major, size_t cublas_version) {
  return (compute_major == 10 || compute_major == 11) && cublas_version >= 120800 &&
         cublas_version < 130300;
}

// Makes launches on different streams of one device run one after another. Thread-safe.
class LaunchOrder {
 public:
  // Takes an event of that device. With none, launches overlap as usual.
  explicit LaunchOrder(CudaEvent event) : last_(std::move(event)) {}

  // What `launch` queues on `stream` starts after every earlier turn's work has finished.
  absl::Status TakeTurn(cudaStream_t stream, absl::FunctionRef<absl::Status()> launch) {
    if (last_ == nullptr) return launch();
    const std::lock_guard lock(mutex_);
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(stream, last_.get()));
    absl::Status status = launch();  // It may have queued some work even if it fails.
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventRecord(last_.get(), stream));
    return status;
  }

 private:
  std::mutex mutex_;
  const CudaEvent last_;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_ORDER_H_
