#ifndef WARPLINE_KERNELS_GEMM_PLAN_CUBLAS_H_
#define WARPLINE_KERNELS_GEMM_PLAN_CUBLAS_H_

#include <cublasLt.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/owners.h"
#include "kernels/gemm/args.h"
#include "kernels/gemm/plan/plan.h"

namespace warpline::kernels {

// On compute capability 10.x and 11.x, algorithm 66 of cuBLAS 12.8 to 13.2 can return wrong results
// while any other kernel uses tensor memory, even another process's (NVIDIA 5807900). The version
// is cublasLtGetVersion's.
constexpr bool HasFaultyAlgorithm(int compute_major, size_t cublas_version) {
  return (compute_major == 10 || compute_major == 11) && cublas_version >= 120800 &&
         cublas_version < 130300;
}

bool IsAlgorithm66(const cublasLtMatmulAlgo_t& algorithm);

// cuBLASLt on one device. Thread-safe.
class CublasGemm {
 public:
  // For the current device.
  static absl::StatusOr<CublasGemm> Create();

  // The algorithms that cuBLASLt suggests for the shape, and some kin of theirs, less those known
  // not to sum K in order.
  std::vector<cublasLtMatmulAlgo_t> Suggest(const GemmArgs& args, bool without_66 = false) const;

  bool NeedsWorkspace(const GemmArgs& args, const cublasLtMatmulAlgo_t& algorithm) const;

  // As CudaGemm::Run, for shapes with no empty dimension and room for the plan's padding.
  absl::Status Run(const GemmArgs& args, const CublasPlan& plan, void* workspace,
                   cudaStream_t stream) const;

  // With the algorithm that cuBLASLt picks by itself, whatever its bits. For comparing speeds.
  absl::Status RunDefault(const GemmArgs& args, void* workspace, cudaStream_t stream) const {
    return Multiply(args, nullptr, workspace, stream);
  }

 private:
  explicit CublasGemm(cublasLtHandle_t handle) : handle_(handle) {}

  std::vector<cublasLtMatmulAlgo_t> Heuristic(const GemmArgs& args, bool without_66) const;
  absl::Status Multiply(const GemmArgs& args, const cublasLtMatmulAlgo_t* algorithm,
                        void* workspace, cudaStream_t stream) const;

  std::unique_ptr<cublasLtContext, CudaDeleter<cublasLtDestroy>> handle_;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_PLAN_CUBLAS_H_
