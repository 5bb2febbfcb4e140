#include "kernels/gemm/plan/cublas.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "absl/strings/str_cat.h"
#include "kernels/gemm/cuda.h"
#include "tensor/status_macros.h"

namespace warpline::kernels {
namespace {

// For a product of a wave or two of blocks, the heuristic often picks a slow shape of cluster, and
// at a long K it may offer little but split-K. So its first few for a short K are tried with each
// of these shapes. With few rows our own kernel wins anyway.
constexpr int64_t kFewRows = 32;
constexpr int64_t kFewResults = 1 << 22;
constexpr int64_t kShortK = 4096;
constexpr size_t kVaried = 4;
constexpr uint16_t kClusterShapes[] = {CUBLASLT_CLUSTER_SHAPE_1x1x1, CUBLASLT_CLUSTER_SHAPE_2x1x1,
                                       CUBLASLT_CLUSTER_SHAPE_1x2x1};

absl::Status CublasStatus(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  // Left in place, a CUDA error behind this one would be blamed on the thread's next launch.
  cudaGetLastError();
  return absl::InternalError(absl::StrCat(call, ": ", cublasLtGetStatusString(status)));
}

cudaDataType CudaType(DType dtype) {
  if (dtype == DType::kF32) return CUDA_R_32F;
  return dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
}

// cuBLAS is column-major, so it is asked for Cᵀ = B·Aᵀ. A bad description fails where it is used.
struct Description {
  explicit Description(const GemmArgs& args) {
    constexpr cublasOperation_t kTranspose = CUBLAS_OP_T;
    cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &kTranspose,
                                   sizeof(kTranspose));
    cublasLtMatrixLayoutInit(&a, CudaType(args.operand), args.k, args.m, args.k);
    cublasLtMatrixLayoutInit(&b, CudaType(args.operand), args.k, args.n, args.k);
    cublasLtMatrixLayoutInit(&c, CudaType(args.result), args.n, args.m, args.c_stride);
  }

  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t a{};
  cublasLtMatrixLayoutOpaque_t b{};
  cublasLtMatrixLayoutOpaque_t c{};
};

// The workspace that the algorithm needs for the shape, or none if it cannot run that.
std::optional<size_t> Check(cublasLtHandle_t handle, const GemmArgs& args,
                            const cublasLtMatmulAlgo_t& algorithm) {
  Description d(args);
  cublasLtMatmulHeuristicResult_t result{};
  const cublasStatus_t status =
      cublasLtMatmulAlgoCheck(handle, &d.product, &d.b, &d.a, &d.c, &d.c, &algorithm, &result);
  return status == CUBLAS_STATUS_SUCCESS ? std::optional(result.workspaceSize) : std::nullopt;
}

int32_t Setting(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t name) {
  int32_t value = 0;
  size_t written = 0;
  cublasLtMatmulAlgoConfigGetAttribute(&algorithm, name, &value, sizeof(value), &written);
  return value;
}

// Split-K also gives plainly wrong sums for some K (NVIDIA 6580689).
bool MaySumInOrder(const cublasLtMatmulAlgo_t& algorithm) {
  const int32_t id = Setting(algorithm, CUBLASLT_ALGO_CONFIG_ID);
  const bool gemv = id == 11 || id == 13 || id == 14 || id == 16;
  const int32_t splits = Setting(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  return !gemv && (splits == 0 || splits == 1);
}

std::vector<cublasLtMatmulAlgo_t> TensorCoreAlgorithms(cublasLtHandle_t handle,
                                                       const GemmArgs& args) {
  const cudaDataType in = CudaType(args.operand);
  const cudaDataType out = CudaType(args.result);
  std::array<int, 128> ids{};
  int count = 0;
  cublasLtMatmulAlgoGetIds(handle, CUBLAS_COMPUTE_32F, CUDA_R_32F, in, in, out, out, ids.size(),
                           ids.data(), &count);
  std::vector<cublasLtMatmulAlgo_t> algorithms;
  for (int i = 0; i < count; ++i) {
    cublasLtMatmulAlgo_t algorithm{};
    uint64_t kind = 0;
    size_t written = 0;
    cublasLtMatmulAlgoInit(handle, CUBLAS_COMPUTE_32F, CUDA_R_32F, in, in, out, out, ids[i],
                           &algorithm);
    cublasLtMatmulAlgoCapGetAttribute(&algorithm, CUBLASLT_ALGO_CAP_NUMERICAL_IMPL_FLAGS, &kind,
                                      sizeof(kind), &written);
    if ((kind & CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK) != 0) algorithms.push_back(algorithm);
  }
  return algorithms;
}

}  // namespace

bool IsAlgorithm66(const cublasLtMatmulAlgo_t& algorithm) {
  return Setting(algorithm, CUBLASLT_ALGO_CONFIG_ID) == 66;
}

absl::StatusOr<CublasGemm> CublasGemm::Create() {
  cublasLtHandle_t handle = nullptr;
  WARPLINE_RETURN_IF_ERROR(CublasStatus(cublasLtCreate(&handle), "cublasLtCreate"));
  return CublasGemm(handle);
}

std::vector<cublasLtMatmulAlgo_t> CublasGemm::Heuristic(const GemmArgs& args,
                                                        bool without_66) const {
  constexpr uint64_t kWorkspace = CudaGemm::kWorkspaceBytes;
  constexpr uint32_t kReductions = CUBLASLT_REDUCTION_SCHEME_NONE;
  cublasLtMatmulPreferenceOpaque_t preference{};
  cublasLtMatmulPreferenceInit(&preference);
  cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                       &kWorkspace, sizeof(kWorkspace));
  cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                       &kReductions, sizeof(kReductions));

  Description d(args);
  std::vector<cublasLtMatmulAlgo_t> algorithms;
  const auto ask = [&](std::vector<cublasLtMatmulHeuristicResult_t> results) {
    int count = 0;
    cublasLtMatmulAlgoGetHeuristic(handle_.get(), &d.product, &d.b, &d.a, &d.c, &d.c, &preference,
                                   results.size(), results.data(), &count);
    for (int i = 0; i < count; ++i) {
      if (results[i].state == CUBLAS_STATUS_SUCCESS && MaySumInOrder(results[i].algo) &&
          !(without_66 && IsAlgorithm66(results[i].algo))) {
        algorithms.push_back(results[i].algo);
      }
    }
  };
  ask(std::vector<cublasLtMatmulHeuristicResult_t>(8));
  if (!without_66) return algorithms;

  // Asked for its best, cuBLASLt may name nothing but forms of 66. So ask about each of the others.
  constexpr uint32_t kByAlgorithm = CUBLASLT_SEARCH_LIMITED_BY_ALGO_ID;
  cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_SEARCH_MODE, &kByAlgorithm,
                                       sizeof(kByAlgorithm));
  for (const cublasLtMatmulAlgo_t& algorithm : TensorCoreAlgorithms(handle_.get(), args)) {
    if (!IsAlgorithm66(algorithm)) ask({{.algo = algorithm}, {.algo = algorithm}});
  }
  return algorithms;
}

std::vector<cublasLtMatmulAlgo_t> CublasGemm::Suggest(const GemmArgs& args, bool without_66) const {
  std::vector<cublasLtMatmulAlgo_t> algorithms = Heuristic(args, without_66);
  if (args.m <= kFewRows || args.m * args.n > kFewResults) return algorithms;
  GemmArgs shorter = args;
  shorter.k = std::min(args.k, kShortK);
  std::vector<cublasLtMatmulAlgo_t> best = Heuristic(shorter, without_66);
  best.resize(std::min(best.size(), kVaried));
  for (cublasLtMatmulAlgo_t algorithm : best) {
    for (const uint16_t shape : kClusterShapes) {
      cublasLtMatmulAlgoConfigSetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID,
                                           &shape, sizeof(shape));
      const auto is_same = [&](const auto& other) {
        return std::ranges::equal(other.data, algorithm.data);
      };
      if (std::ranges::none_of(algorithms, is_same) && Check(handle_.get(), args, algorithm)) {
        algorithms.push_back(algorithm);
      }
    }
  }
  return algorithms;
}

bool CublasGemm::NeedsWorkspace(const GemmArgs& args, const cublasLtMatmulAlgo_t& algorithm) const {
  return Check(handle_.get(), args, algorithm) != 0;
}

absl::Status CublasGemm::Run(const GemmArgs& args, const CublasPlan& plan, void* workspace,
                             cudaStream_t stream) const {
  GemmArgs padded = args;
  padded.m = std::max(args.m, plan.padded_rows);
  return Multiply(padded, &plan.algorithm, workspace, stream);
}

absl::Status CublasGemm::Multiply(const GemmArgs& args, const cublasLtMatmulAlgo_t* algorithm,
                                  void* workspace, cudaStream_t stream) const {
  constexpr float kAlpha = 1;
  constexpr float kBeta = 0;
  Description d(args);
  return CublasStatus(cublasLtMatmul(handle_.get(), &d.product, &kAlpha, args.b, &d.b, args.a, &d.a,
                                     &kBeta, args.c, &d.c, args.c, &d.c, algorithm, workspace,
                                     workspace == nullptr ? 0 : CudaGemm::kWorkspaceBytes, stream),
                      "cublasLtMatmul");
}

}  // namespace warpline::kernels
