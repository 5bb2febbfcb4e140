#ifndef WARPLINE_KERNELS_GEMM_CUDA_H_
#define WARPLINE_KERNELS_GEMM_CUDA_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/gemm/args.h"

namespace warpline::kernels {

struct CudaGemmOptions {
  bool use_cublas = true;  // False runs our own kernel for every shape.
};

// GEMM for one device, shared by its lanes. Thread-safe.
class CudaGemm {
 public:
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;

  // For the current device. Allocates everything that Run will use.
  static absl::StatusOr<std::unique_ptr<CudaGemm>> Create(const CudaGemmOptions& options);

  virtual ~CudaGemm() = default;

  // Queues the product without waiting or allocating. `workspace` is kWorkspaceBytes of device
  // memory that only `stream` uses.
  virtual absl::Status Run(const GemmArgs& args, void* workspace, cudaStream_t stream) = 0;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_CUDA_H_
