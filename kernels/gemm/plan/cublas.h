#ifndef WARPLINE_KERNELS_GEMM_PLAN_CUBLAS_H_
#define WARPLINE_KERNELS_GEMM_PLAN_CUBLAS_H_

#include <cublasLt.h>

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/owners.h"
#include "kernels/gemm/args.h"
#include "kernels/gemm/plan/plan.h"

namespace warpline::kernels {

// Whether this is the algorithm that has the fault described at GemmsMustTakeTurns.
bool NeedsTurns(const cublasLtMatmulAlgo_t& algorithm);

// cuBLASLt on one device. Thread-safe.
class CublasGemm {
 public:
  // For the current device.
  static absl::StatusOr<CublasGemm> Create();

  // The algorithms that cuBLASLt suggests for the shape, less those known not to sum K in order.
  std::vector<cublasLtMatmulAlgo_t> Suggest(const GemmArgs& args) const;

  bool NeedsWorkspace(const GemmArgs& args, const cublasLtMatmulAlgo_t& algorithm) const;

  // As CudaGemm::Run, for shapes with no empty dimension and room for the plan's padding.
  absl::Status Run(const GemmArgs& args, const CublasPlan& plan, void* workspace,
                   cudaStream_t stream) const;

 private:
  explicit CublasGemm(cublasLtHandle_t handle) : handle_(handle) {}

  std::unique_ptr<cublasLtContext, CudaDeleter<cublasLtDestroy>> handle_;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_PLAN_CUBLAS_H_
