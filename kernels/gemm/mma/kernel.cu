// A block takes one tile of C at a time, usually its only one, and walks K from start to end. Its
// last warps keep a ring of stages in shared memory full (copy.cuh); the others multiply
// (sums.cuh). Each element is summed in order, 16 values of K at a time, so its bits do not depend
// on the tiling.
#include "kernels/gemm/mma/kernel.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <utility>

#include "kernels/gemm/arithmetic.h"
#include "kernels/gemm/mma/copy.cuh"
#include "kernels/gemm/mma/group.cuh"
#include "kernels/gemm/mma/params.cuh"
#include "kernels/gemm/mma/ptx.cuh"
#include "kernels/gemm/mma/ring.cuh"
#include "kernels/gemm/mma/sums.cuh"

namespace warpline::kernels {
namespace {

using mma::Copier;
using mma::kWarpSize;
using mma::Params;

// Blocks run down this many tiles before moving across, so that a wave's operands fit in L2.
constexpr int kTilesPerGroup = 16;

// Stores a warp's sums, for the tile whose corner is at `tile_row` and `tile_column`.
template <typename Sums, typename Round>
__device__ void StoreAs(const Params& p, const Sums& sums, int tile_row, int tile_column,
                        Round round) {
  using Pair = decltype(round(float2{}));
  const int lane = threadIdx.x;
  const int column = tile_column + sums.column + lane % 4 * 2;
  const int room = p.n - column;
  const bool in_pairs = p.aligned_pairs && 8 * (Sums::kAcross - 1) + 1 < room;
#pragma unroll
  for (int i = 0; i < 2 * Sums::kDown; ++i) {
    const int row = tile_row + sums.row + 8 * i + lane / 4;
    if (row >= p.m) return;
    auto* to = static_cast<decltype(Pair::x)*>(p.c) + row * p.c_stride + column;
    const auto pair = [&](int j) { return round(sums.Result(i / 2, j, i % 2 != 0)); };
    if (in_pairs) {
#pragma unroll
      for (int j = 0; j < Sums::kAcross; ++j) *reinterpret_cast<Pair*>(to + 8 * j) = pair(j);
      continue;
    }
#pragma unroll
    for (int j = 0; j < Sums::kAcross; ++j) {
      if (8 * j < room) to[8 * j] = pair(j).x;
      if (8 * j + 1 < room) to[8 * j + 1] = pair(j).y;
    }
  }
}

template <DType kOperand, typename Sums>
__device__ void Store(const Params& p, const Sums& sums, int row, int column) {
  if (p.f32_result) {
    StoreAs(p, sums, row, column, [](float2 pair) { return pair; });
  } else if constexpr (kOperand == DType::kF16) {
    StoreAs(p, sums, row, column, [](float2 pair) { return __float22half2_rn(pair); });
  } else {
    StoreAs(p, sums, row, column, [](float2 pair) { return __float22bfloat162_rn(pair); });
  }
}

// threadIdx.x is the lane and threadIdx.y the warp. Only a conditional kernel can take several
// tiles, since that loop would slow the others by up to 5%.
template <DType kOperand, Variant kVariant, int kWarpRows, int kWarpColumns, int kSlabs>
__global__ __launch_bounds__((kMaxMultiplyingWarps + kCopyingWarps) * kWarpSize,
                             1) void MultiplyTile(const __grid_constant__ Params p) {
  if constexpr (WarpTile{kWarpRows, kWarpColumns}.needs_group() && !group::kAvailable) __trap();
  constexpr bool kConditional = kVariant == Variant::kConditional;
  constexpr bool kMovesRegisters = MovesRegisters(group::kAvailable, kVariant, kWarpRows);
  extern __shared__ __align__(kSlabAlignment) char shared[];
  const int lane = threadIdx.x;
  // A shuffle tells the compiler that a value is uniform, and not worth working out again.
  const int warp = __shfl_sync(~0U, threadIdx.y, 0);
  const uint32_t base =
      __shfl_sync(~0U, static_cast<uint32_t>(__cvta_generic_to_shared(shared)), 0);
  const int tile_row = (blockIdx.z * kTilesPerGroup + blockIdx.x) * p.tile_rows;
  int tile_column = blockIdx.y * p.tile_columns;
  if (tile_row >= p.m) return;
  if constexpr (kConditional) {
#if __CUDA_ARCH__ >= 900
    cudaTriggerProgrammaticLaunchCompletion();
    cudaGridDependencySynchronize();
#endif
    if (*p.only_if == 0) return;
  }
  mma::Ring ring(base, p.stages, kSlabs * p.slab_bytes);

  // Start. While the copiers get ready, B can be on its way to L2.
  if (warp < p.multiplying_warps) {
    for (int i = warp * kWarpSize + lane; i < p.tile_columns * kSlabs;
         i += p.multiplying_warps * kWarpSize) {
      const int column = tile_column + i / kSlabs;
      const int k = i % kSlabs * kSlabDepth;
      if (column < p.n && k < p.k) ptx::PrefetchLine(p.b + column * AlignedStride(p.k) + k);
    }
  } else if (warp == p.multiplying_warps && ptx::Elect()) {
    Copier::Prepare(p);
    ring.Init(Copier::kThreads, p.multiplying_warps * Copier::kReleasesInWarp);
  }
  __syncthreads();

  // Copy.
  if (warp >= p.multiplying_warps) {
    if constexpr (kMovesRegisters) group::KeepOnlyRegisters<40>();
    if (!Copier::TakesPart(warp - p.multiplying_warps)) return;
    do {
      for (int step = 0; step < p.steps; ++step, ring.Advance()) {
        if (step >= p.stages || kConditional) ptx::Wait(ring.free(), ring.parity() ^ 1);
        Copier::Fill<kSlabs>(p, ring, tile_row, tile_column, step * kSlabs * kSlabDepth);
      }
    } while (kConditional && (tile_column += p.sweep_columns) < p.n);
    Copier::Finish();
    return;
  }

  // Multiply.
  if constexpr (kMovesRegisters) group::TakeRegisters<232>();
  do {
    if constexpr (group::kAvailable && kWarpRows == kGroupRows && kVariant != Variant::kF64) {
      static_assert(kSlabs == 1 && !kConditional);
      const auto sums = mma::SumInGroup<kOperand, kVariant, kWarpColumns>(p, ring, warp);
      Store<kOperand>(p, sums, tile_row, tile_column);
    } else {
      const auto sums =
          mma::SumAlone<kOperand, kVariant, kWarpRows, kWarpColumns, kSlabs>(p, ring, warp);
      Store<kOperand>(p, sums, tile_row, tile_column);
    }
  } while (kConditional && (tile_column += p.sweep_columns) < p.n);
}

__global__ void AlignRows(const uint16_t* from, int rows, int k, uint4* to) {
  const int pieces_per_row = AlignedStride(k) / 8;
  const int piece = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = piece / pieces_per_row;
  const int first = piece % pieces_per_row * 8;
  if (row >= rows) return;
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (first + i < k) words[i / 2] |= uint32_t{from[row * k + first + i]} << (i % 2 * 16);
  }
  to[piece] = {words[0], words[1], words[2], words[3]};
}

// Never launched. Its attributes tell the host which code the driver has picked.
__global__ __launch_bounds__((group::kAvailable ? kGroupWarps : 1) * kWarpSize) void Probe() {}

using Kernel = void (*)(Params);

template <DType kOperand, Variant kVariant, size_t kIndex>
constexpr Kernel KernelIfAny() {
  constexpr WarpTile kTile = kWarpTiles[kIndex];
  if constexpr (kTile.ExistsAs(kVariant)) {
    return MultiplyTile<kOperand, kVariant, kTile.rows, kTile.columns, kTile.slabs>;
  }
  return nullptr;
}

// By variant, and then by warp tile. Those that do not exist are null.
template <DType kOperand, size_t... kIndex>
constexpr auto KernelsOf(std::index_sequence<kIndex...>) {
  return std::array{std::array{KernelIfAny<kOperand, Variant::kPlain, kIndex>()...},
                    std::array{KernelIfAny<kOperand, Variant::kConditional, kIndex>()...},
                    std::array{KernelIfAny<kOperand, Variant::kCarried, kIndex>()...},
                    std::array{KernelIfAny<kOperand, Variant::kCarriedOften, kIndex>()...},
                    std::array{KernelIfAny<kOperand, Variant::kF64, kIndex>()...}};
}

const auto& Kernels(DType operand) {
  constexpr std::make_index_sequence<kWarpTiles.size()> kAll;
  static const std::array kKernels = {KernelsOf<DType::kF16>(kAll), KernelsOf<DType::kBF16>(kAll)};
  return kKernels[operand == DType::kF16 ? 0 : 1];
}

}  // namespace

cudaError_t DescribeMmaKernels(DeviceLimits& limits) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, Probe);
  limits.has_copy_engine = attributes.ptxVersion >= 90;
  limits.has_groups = attributes.maxThreadsPerBlock == kGroupWarps * kWarpSize;
  return error;
}

cudaError_t LoadMmaKernels(const DeviceLimits& limits) {
  for (const DType operand : {DType::kF16, DType::kBF16}) {
    for (const auto& kernels : Kernels(operand)) {
      for (const Kernel kernel : kernels) {
        if (kernel == nullptr) continue;
        const cudaError_t error = cudaFuncSetAttribute(
            kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_bytes);
        if (error != cudaSuccess) return error;
      }
    }
  }
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, AlignRows);
}

cudaError_t LaunchMmaKernel(const GemmArgs& args, const MmaLaunch& launch, cudaStream_t stream) {
  const Tiling& tiling = launch.tiling;
  const int slabs = tiling.warp().slabs;
  const uintptr_t row_starts =
      reinterpret_cast<uintptr_t>(args.c) / ElementBytes(args.result) | args.c_stride;
  const int blocks_across =
      std::min<int64_t>(DivideUp(args.n, tiling.columns()), launch.blocks_across);
  const Params params{
      .a_map = launch.a.map,
      .b_map = launch.b.map,
      .a = static_cast<const uint16_t*>(args.a),
      .b = static_cast<const uint16_t*>(args.b),
      .c = args.c,
      .c_stride = args.c_stride,
      .m = static_cast<int>(args.m),
      .n = static_cast<int>(args.n),
      .k = static_cast<int>(args.k),
      .tile_rows = tiling.rows(),
      .tile_columns = tiling.columns(),
      .b_offset = tiling.rows() * kSlabRowBytes,
      .slab_bytes = tiling.stage_bytes() / slabs,
      .multiplying_warps = tiling.warps_down * tiling.warps_across,
      .stages = tiling.stages,
      .steps = static_cast<int>(DivideUp(args.k, int64_t{slabs} * kSlabDepth)),
      .copied_bytes = slabs * (launch.a.box_rows + launch.b.box_rows) * kSlabRowBytes,
      .f32_result = args.result == DType::kF32,
      .aligned_pairs = row_starts % 2 == 0,
      .sweep_columns = blocks_across * tiling.columns(),
      .only_if = launch.only_if};
  const int64_t tiles_down = DivideUp(args.m, tiling.rows());
  static_assert(kCopyingWarps == kGroupWarps);
  const bool one_copier =
      launch.limits.has_copy_engine &&
      !MovesRegisters(launch.limits.has_groups, launch.variant, tiling.warp().rows);
  // This came with compute capability 9.0, as the copy engine did.
  cudaLaunchAttribute start_early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  start_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      .gridDim = dim3(std::min<int64_t>(tiles_down, kTilesPerGroup), blocks_across,
                      DivideUp(tiles_down, kTilesPerGroup)),
      .blockDim = dim3(kWarpSize, params.multiplying_warps + (one_copier ? 1 : kCopyingWarps)),
      .dynamicSmemBytes = static_cast<size_t>(tiling.shared_bytes()),
      .stream = stream,
      .attrs = &start_early,
      .numAttrs = launch.only_if != nullptr && launch.limits.has_copy_engine ? 1U : 0U};
  const Kernel kernel = Kernels(args.operand)[static_cast<int>(launch.variant)][tiling.kernel];
  return cudaLaunchKernelEx(&config, kernel, params);
}

cudaError_t LaunchAlignRows(const uint16_t* from, int rows, int k, uint16_t* to,
                            cudaStream_t stream) {
  constexpr int kThreads = 256;
  const cudaLaunchConfig_t config{.gridDim = dim3(DivideUp(rows * DivideUp(k, 8), kThreads)),
                                  .blockDim = dim3(kThreads),
                                  .stream = stream};
  return cudaLaunchKernelEx(&config, AlignRows, from, rows, k, reinterpret_cast<uint4*>(to));
}

}  // namespace warpline::kernels
