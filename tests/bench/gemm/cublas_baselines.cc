#include "tests/bench/gemm/cublas_baselines.h"

#include <algorithm>
#include <cstdint>
#include <set>

#include "absl/strings/str_cat.h"
#include "kernels/gemm/cuda.h"
#include "tensor/status_macros.h"

#define RETURN_IF_CUBLAS_ERROR(...) WARPLINE_RETURN_IF_ERROR(StatusOf((__VA_ARGS__), #__VA_ARGS__))

namespace warpline::bench {
namespace {

using kernels::CublasPlan;
using kernels::CudaGemm;
using kernels::GemmArgs;

// Eight times ours, so that room for partial sums rules no algorithm out.
constexpr uint64_t kPlanWorkspaceBytes = 8 * CudaGemm::kWorkspaceBytes;
constexpr int kMaxSuggestions = 128;
constexpr float kAlpha = 1;
constexpr float kBeta = 0;

absl::Status StatusOf(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  const cudaError_t cause = cudaGetLastError();  // Reading it spares the next launch the blame.
  return absl::InternalError(absl::StrCat(call, ": ", cublasLtGetStatusString(status),
                                          "; CUDA says: ", cudaGetErrorString(cause)));
}

cudaDataType ResultType(const GemmArgs& args) {
  return args.result == DType::kF32 ? CUDA_R_32F : CUDA_R_16F;
}

// cuBLAS is column-major, so it is asked for Cᵀ = B·Aᵀ.
struct Problem {
  absl::Status Describe(const GemmArgs& args, int64_t rows) {
    constexpr cublasOperation_t kTranspose = CUBLAS_OP_T;
    RETURN_IF_CUBLAS_ERROR(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    RETURN_IF_CUBLAS_ERROR(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA,
                                                          &kTranspose, sizeof(kTranspose)));
    RETURN_IF_CUBLAS_ERROR(cublasLtMatrixLayoutInit(&a, CUDA_R_16F, args.k, rows, args.k));
    RETURN_IF_CUBLAS_ERROR(cublasLtMatrixLayoutInit(&b, CUDA_R_16F, args.k, args.n, args.k));
    RETURN_IF_CUBLAS_ERROR(
        cublasLtMatrixLayoutInit(&c, ResultType(args), args.n, rows, args.c_stride));
    return absl::OkStatus();
  }

  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t a{};
  cublasLtMatrixLayoutOpaque_t b{};
  cublasLtMatrixLayoutOpaque_t c{};
};

}  // namespace

absl::StatusOr<CublasBaselines> CublasBaselines::Create(cudaStream_t stream) {
  CublasBaselines made;
  made.stream_ = stream;
  WARPLINE_ASSIGN_OR_RETURN(made.default_workspace_,
                            kernels::AllocateDevice(CudaGemm::kWorkspaceBytes));
  WARPLINE_ASSIGN_OR_RETURN(made.plan_workspace_, kernels::AllocateDevice(kPlanWorkspaceBytes));
  WARPLINE_ASSIGN_OR_RETURN(made.planners_cublas_, kernels::CublasGemm::Create());

  cublasHandle_t cublas = nullptr;
  RETURN_IF_CUBLAS_ERROR(cublasCreate(&cublas));
  made.cublas_.reset(cublas);
  RETURN_IF_CUBLAS_ERROR(cublasSetStream(cublas, stream));
  RETURN_IF_CUBLAS_ERROR(
      cublasSetWorkspace(cublas, made.default_workspace_.get(), CudaGemm::kWorkspaceBytes));

  cublasLtHandle_t cublas_lt = nullptr;
  RETURN_IF_CUBLAS_ERROR(cublasLtCreate(&cublas_lt));
  made.cublas_lt_.reset(cublas_lt);
  return made;
}

absl::Status CublasBaselines::RunDefault(const GemmArgs& args) const {
  return StatusOf(
      cublasGemmEx(cublas_.get(), CUBLAS_OP_T, CUBLAS_OP_N, args.n, args.m, args.k, &kAlpha, args.b,
                   CUDA_R_16F, args.k, args.a, CUDA_R_16F, args.k, &kBeta, args.c, ResultType(args),
                   args.c_stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
      "cublasGemmEx");
}

absl::StatusOr<std::vector<cublasLtMatmulAlgo_t>> CublasBaselines::Suggest(
    const GemmArgs& shape) const {
  // A new preference allows every way of adding up a split K.
  cublasLtMatmulPreferenceOpaque_t preference{};
  RETURN_IF_CUBLAS_ERROR(cublasLtMatmulPreferenceInit(&preference));
  RETURN_IF_CUBLAS_ERROR(
      cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                           &kPlanWorkspaceBytes, sizeof(kPlanWorkspaceBytes)));
  Problem p;
  WARPLINE_RETURN_IF_ERROR(p.Describe(shape, shape.m));
  std::vector<cublasLtMatmulHeuristicResult_t> results(kMaxSuggestions);
  int count = 0;
  RETURN_IF_CUBLAS_ERROR(cublasLtMatmulAlgoGetHeuristic(cublas_lt_.get(), &p.product, &p.b, &p.a,
                                                        &p.c, &p.c, &preference, kMaxSuggestions,
                                                        results.data(), &count));
  std::vector<cublasLtMatmulAlgo_t> algorithms = planners_cublas_->Suggest(shape);
  for (int i = 0; i < count; ++i) {
    const auto same = [&](const cublasLtMatmulAlgo_t& known) {
      return std::ranges::equal(known.data, results[i].algo.data);
    };
    if (results[i].state == CUBLAS_STATUS_SUCCESS && std::ranges::none_of(algorithms, same)) {
      algorithms.push_back(results[i].algo);
    }
  }
  return algorithms;
}

absl::StatusOr<std::vector<CublasPlan>> CublasBaselines::Plans(const GemmArgs& shape) const {
  std::set<int64_t> sizes = {shape.m};
  for (const int64_t rows : kernels::PaddingsOf(shape)) sizes.insert(std::max(rows, shape.m));
  std::vector<CublasPlan> plans;
  for (const int64_t rows : sizes) {
    GemmArgs padded = shape;
    padded.m = rows;
    WARPLINE_ASSIGN_OR_RETURN(const std::vector<cublasLtMatmulAlgo_t> algorithms, Suggest(padded));
    for (const cublasLtMatmulAlgo_t& algorithm : algorithms) plans.push_back({algorithm, rows});
  }
  return plans;
}

absl::Status CublasBaselines::RunPlan(const GemmArgs& args, const CublasPlan& plan) const {
  Problem p;
  WARPLINE_RETURN_IF_ERROR(p.Describe(args, plan.padded_rows));
  return StatusOf(cublasLtMatmul(cublas_lt_.get(), &p.product, &kAlpha, args.b, &p.b, args.a, &p.a,
                                 &kBeta, args.c, &p.c, args.c, &p.c, &plan.algorithm,
                                 plan_workspace_.get(), kPlanWorkspaceBytes, stream_),
                  "cublasLtMatmul");
}

}  // namespace warpline::bench
