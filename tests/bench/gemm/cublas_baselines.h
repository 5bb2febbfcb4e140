#ifndef WARPLINE_TESTS_BENCH_GEMM_CUBLAS_BASELINES_H_
#define WARPLINE_TESTS_BENCH_GEMM_CUBLAS_BASELINES_H_

#include <cublasLt.h>
#include <cublas_v2.h>

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/owners.h"
#include "kernels/gemm/args.h"
#include "kernels/gemm/plan/cublas.h"
#include "kernels/gemm/plan/plan.h"

namespace warpline::bench {

// The two ways to run a GEMM of f16 operands with NVIDIA's library alone. Owns the handles and a
// workspace for each way. Not thread-safe.
class CublasBaselines {
 public:
  // For the current device. Every launch goes to `stream`, which must outlive the result.
  static absl::StatusOr<CublasBaselines> Create(cudaStream_t stream);

  // cublasGemmEx with its default algorithm.
  absl::Status RunDefault(const kernels::GemmArgs& args) const;

  // Every algorithm that cuBLASLt's heuristic offers, split-K included, whatever bits it gives.
  // They get the paddings of M that our planner tries, and our planner's candidates are among them.
  absl::StatusOr<std::vector<kernels::CublasPlan>> Plans(const kernels::GemmArgs& shape) const;

  absl::Status RunPlan(const kernels::GemmArgs& args, const kernels::CublasPlan& plan) const;

 private:
  CublasBaselines() = default;

  absl::StatusOr<std::vector<cublasLtMatmulAlgo_t>> Suggest(const kernels::GemmArgs& shape) const;

  cudaStream_t stream_ = nullptr;
  kernels::DeviceMemory default_workspace_;
  kernels::DeviceMemory plan_workspace_;
  std::unique_ptr<cublasContext, kernels::CudaDeleter<cublasDestroy>> cublas_;
  std::unique_ptr<cublasLtContext, kernels::CudaDeleter<cublasLtDestroy>> cublas_lt_;
  std::optional<kernels::CublasGemm> planners_cublas_;
};

}  // namespace warpline::bench

#endif  // WARPLINE_TESTS_BENCH_GEMM_CUBLAS_BASELINES_H_
