#include "kernels/gemm/mma/gemm.h"

#include <algorithm>
#include <cstddef>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/status.h"
#include "kernels/gemm/cuda.h"

namespace warpline::kernels {
namespace {

void* ResultAt(const GemmArgs& args, int64_t row, int64_t column) {
  return static_cast<std::byte*>(args.c) +
         (row * args.c_stride + column) * ElementBytes(args.result);
}

}  // namespace

absl::StatusOr<DeviceLimits> CurrentDeviceLimits() {
  int device = 0;
  DeviceLimits limits{};
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDevice(&device));
  WARPLINE_RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&limits.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaDeviceGetAttribute(
      &limits.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  WARPLINE_RETURN_IF_CUDA_ERROR(DescribeMmaKernels(limits));
  return limits;
}

absl::StatusOr<MmaGemm> MmaGemm::Create(const DeviceLimits& limits) {
  WARPLINE_RETURN_IF_CUDA_ERROR(LoadMmaKernels(limits));
  return MmaGemm(limits);
}

absl::Status MmaGemm::Run(const GemmArgs& args, void* workspace, cudaStream_t stream) const {
  if (args.k == 0) {
    const int64_t bytes = ElementBytes(args.result);
    WARPLINE_RETURN_IF_CUDA_ERROR(
        cudaMemset2DAsync(args.c, args.c_stride * bytes, 0, args.n * bytes, args.m, stream));
    return absl::OkStatus();
  }
  if (args.k != AlignedStride(args.k)) return RunInPanels(args, workspace, stream);
  GemmArgs first = args;
  first.m -= RowsToLaunchApart(args.m, args.n, limits_, VariantFor(args.k));
  WARPLINE_RETURN_IF_ERROR(RunAligned(first, stream));
  if (first.m == args.m) return absl::OkStatus();
  GemmArgs rest = args;
  rest.m -= first.m;
  rest.a = static_cast<const uint16_t*>(args.a) + first.m * args.k;
  rest.c = ResultAt(args, first.m, 0);
  return RunAligned(rest, stream);
}

// Copies as many rows of A and B as fit into the workspace, aligned, and multiplies those.
absl::Status MmaGemm::RunInPanels(const GemmArgs& args, void* workspace,
                                  cudaStream_t stream) const {
  const int64_t stride = AlignedStride(args.k);
  const int64_t room = CudaGemm::kWorkspaceBytes / sizeof(uint16_t) / stride;
  if (room < 2) return absl::InvalidArgumentError(absl::StrCat("gemm: K is too large: ", args.k));
  const int64_t a_rows = std::min(args.m, room / 2);
  const int64_t b_rows = room - a_rows;
  auto* a = static_cast<uint16_t*>(workspace);
  uint16_t* b = a + a_rows * stride;

  GemmArgs panel = args;
  panel.a = a;
  panel.b = b;
  for (int64_t row = 0; row < args.m; row += a_rows) {
    panel.m = std::min(a_rows, args.m - row);
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchAlignRows(
        static_cast<const uint16_t*>(args.a) + row * args.k, panel.m, args.k, a, stream));
    for (int64_t column = 0; column < args.n; column += b_rows) {
      panel.n = std::min(b_rows, args.n - column);
      panel.c = ResultAt(args, row, column);
      WARPLINE_RETURN_IF_CUDA_ERROR(LaunchAlignRows(
          static_cast<const uint16_t*>(args.b) + column * args.k, panel.n, args.k, b, stream));
      WARPLINE_RETURN_IF_ERROR(RunAligned(panel, stream));
    }
  }
  return absl::OkStatus();
}

absl::Status MmaGemm::RunAligned(const GemmArgs& args, cudaStream_t stream,
                                 const uint32_t* only_if) const {
  const Variant variant = only_if != nullptr ? Variant::kConditional : VariantFor(args.k);
  const Tiling tiling = ChooseTiling(args.m, args.n, limits_, variant);
  MmaLaunch launch{variant, tiling, limits_};
  if (limits_.has_copy_engine) {
    WARPLINE_ASSIGN_OR_RETURN(launch.a, Map(args.a, args.m, args.k, tiling.rows()));
    WARPLINE_ASSIGN_OR_RETURN(launch.b, Map(args.b, args.n, args.k, tiling.columns()));
  }
  if (only_if != nullptr) {
    launch.only_if = only_if;
    launch.blocks_across = limits_.shared_bytes / tiling.shared_bytes() * limits_.multiprocessors;
  }
  WARPLINE_RETURN_IF_CUDA_ERROR(LaunchMmaKernel(args, launch, stream));
  return absl::OkStatus();
}

absl::StatusOr<OperandMap> MmaGemm::Map(const void* operand, int64_t rows, int64_t k,
                                        int tile_rows) const {
  OperandMap result{.box_rows = static_cast<int>(std::min<int64_t>(rows, tile_rows))};
  const cuuint64_t shape[] = {static_cast<cuuint64_t>(k), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = AlignedStride(k) * sizeof(uint16_t);
  const cuuint32_t box[] = {kSlabDepth, static_cast<cuuint32_t>(result.box_rows)};
  const cuuint32_t element_strides[] = {1, 1};
  WARPLINE_RETURN_IF_ERROR(encode_(
      &result.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(operand), shape, &row_bytes,
      box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return result;
}

}  // namespace warpline::kernels
