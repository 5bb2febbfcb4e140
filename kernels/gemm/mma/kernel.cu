// A block takes one tile of C at a time, usually its only one, and walks K from start to end. Its
// first warp keeps a ring of stages in shared memory full through the copy engine; the others
// multiply. Each element is one chain of mma instructions over 16 values of K at a time, so its
// bits do not depend on the tiling.
#include "kernels/gemm/mma/kernel.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <type_traits>
#include <utility>

#include "kernels/gemm/arithmetic.h"
#include "kernels/gemm/mma/ptx.cuh"

namespace warpline::kernels {
namespace {

constexpr int kWarpSize = 32;
// Blocks run down this many tiles before moving across, so that a wave's operands fit in L2.
constexpr int kTilesPerGroup = 16;

struct Params {
  const uint16_t* b;
  void* c;
  int64_t c_stride;
  int m;
  int n;
  int k;
  int tile_rows;
  int tile_columns;
  int stages;
  int steps;         // Stages' worth of K.
  int copied_bytes;  // For each stage.
  bool f32_result;
  bool aligned_pairs;  // Whether two neighbours in C can be one store.
  // For a conditional kernel.
  int sweep_columns;  // From one of a block's tiles to its next.
  const uint32_t* only_if;
};

// A position in the ring of stages. A stage has one barrier for "full" and one for "free".
class Ring {
 public:
  __device__ Ring(uint32_t shared, int stages, int stage_bytes)
      : shared_(shared), stages_(stages), stage_bytes_(stage_bytes) {}

  // For one thread. A fixed count makes this straight-line code, which every copy waits for.
  __device__ void Init(int readers) const {
#pragma unroll
    for (int stage = 0; stage < kMaxStages; ++stage) {
      ptx::InitBarrier(shared_ + 16 * stage, 1);
      ptx::InitBarrier(shared_ + 16 * stage + 8, readers);
    }
    ptx::PublishBarriers();
  }
  __device__ uint32_t full() const { return shared_ + 16 * stage_; }
  __device__ uint32_t free() const { return full() + 8; }
  __device__ uint32_t slabs() const { return shared_ + kSlabAlignment + stage_ * stage_bytes_; }
  __device__ uint32_t parity() const { return parity_; }
  __device__ void Advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  uint32_t shared_;
  int stages_;
  int stage_bytes_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// The offset in a slab of a row's 16-byte piece, under the copy engine's 128-byte swizzle.
__device__ uint32_t Swizzled(int row, int piece) {
  return row * kSlabRowBytes + (piece ^ (row & 7)) * 16;
}

template <typename Pair>
__device__ void StorePair(const Params& p, int row, int column, Pair pair) {
  if (row >= p.m || column >= p.n) return;
  auto* to = static_cast<decltype(pair.x)*>(p.c) + row * p.c_stride + column;
  if (p.aligned_pairs && column + 1 < p.n) {
    *reinterpret_cast<Pair*>(to) = pair;
    return;
  }
  to[0] = pair.x;
  if (column + 1 < p.n) to[1] = pair.y;
}

// Adding zero turns -0 into 0.
template <typename Sum>
__device__ float Settle(Sum sum) {
  return static_cast<float>(sum) + 0.0F;
}

template <DType kOperand>
__device__ void Store(const Params& p, int row, int column, float2 pair) {
  if (p.f32_result) {
    StorePair(p, row, column, pair);
  } else if constexpr (kOperand == DType::kF16) {
    StorePair(p, row, column, __float22half2_rn(pair));
  } else {
    StorePair(p, row, column, __float22bfloat162_rn(pair));
  }
}

// Unrolled, the code for f64 sums would run out of registers.
template <typename Sums>
constexpr bool kUnrolls = std::is_same_v<Sums, float4>;

// Adds one slab's product to a warp's sums. The warp's rows of A start at `a`, and of B at `b`.
template <DType kOperand, typename Sums, int kDown, int kAcross>
__device__ void MultiplySlab(uint32_t a, uint32_t b, Sums (&sums)[kDown][kAcross]) {
  const int lane = threadIdx.x;
#pragma unroll(kUnrolls<Sums> ? 2 : 1)
  for (int piece = 0; piece < 8; piece += 4) {
    uint4 right[kAcross];
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      right[j] =
          ptx::LoadMatrices(b + Swizzled(lane % 8, piece + lane / 8) + 8 * j * kSlabRowBytes);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const uint4 left = ptx::LoadMatrices(a + Swizzled(lane % 16, piece + 2 * half + lane / 16) +
                                             16 * i * kSlabRowBytes);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          ptx::MultiplyAdd<kOperand>(sums[i][j], left, half == 0 ? right[j].x : right[j].z,
                                     half == 0 ? right[j].y : right[j].w);
        }
      }
    }
  }
}

// threadIdx.x is the lane and threadIdx.y the warp. Sums is four floats or four doubles. Only a
// conditional kernel can take several tiles, since that loop would slow the others by up to 5%.
template <DType kOperand, typename Sums, bool kConditional, int kWarpRows, int kWarpColumns,
          int kSlabs>
__global__ __launch_bounds__((kMaxMultiplyingWarps + 1) * kWarpSize,
                             1) void MultiplyTile(const __grid_constant__ CUtensorMap a,
                                                  const __grid_constant__ CUtensorMap b,
                                                  const Params p) {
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
    cudaGridDependencySynchronize();
    if (*p.only_if == 0) return;
  }
  const int a_bytes = p.tile_rows * kSlabRowBytes;
  const int slab_bytes = a_bytes + p.tile_columns * kSlabRowBytes;
  Ring ring(base, p.stages, kSlabs * slab_bytes);

  // Start. The copy engine has to fetch its maps first; meanwhile B can be on its way to L2.
  if (warp > 0) {
    for (int i = (warp - 1) * kWarpSize + lane; i < p.tile_columns * kSlabs;
         i += (blockDim.y - 1) * kWarpSize) {
      const int column = tile_column + i / kSlabs;
      const int k = i % kSlabs * kSlabDepth;
      if (column < p.n && k < p.k) ptx::PrefetchLine(p.b + column * AlignedStride(p.k) + k);
    }
  } else if (ptx::Elect()) {
    ptx::PrefetchMap(b);
    ptx::PrefetchMap(a);
    ring.Init(blockDim.y - 1);
  }
  __syncthreads();

  // Copy. Whatever lies past an operand's edge arrives as zeros.
  if (warp == 0) {
    if (!ptx::Elect()) return;
    do {
      for (int step = 0; step < p.steps; ++step, ring.Advance()) {
        if (step >= p.stages || kConditional) ptx::Wait(ring.free(), ring.parity() ^ 1);
        ptx::ArriveExpecting(ring.full(), p.copied_bytes);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const uint32_t to = ring.slabs() + slab * slab_bytes;
          const int k = (step * kSlabs + slab) * kSlabDepth;
          ptx::CopyBox(to + a_bytes, b, tile_column, k, ring.full());
          ptx::CopyBox(to, a, tile_row, k, ring.full());
        }
      }
    } while (kConditional && (tile_column += p.sweep_columns) < p.n);
    return;
  }

  // Multiply. Rows that no box covers hold stale bits, which reach only sums that are not stored.
  constexpr int kDown = kWarpRows / 16;
  constexpr int kAcross = kWarpColumns / 8;
  const int warps_across = p.tile_columns / kWarpColumns;
  const int row = (warp - 1) / warps_across * kWarpRows;
  const int column = (warp - 1) % warps_across * kWarpColumns;
  do {
    Sums sums[kDown][kAcross] = {};
    for (int step = 0; step < p.steps; ++step, ring.Advance()) {
      ptx::Wait(ring.full(), ring.parity());
#pragma unroll(kUnrolls<Sums> ? kSlabs : 1)
      for (int slab = 0; slab < kSlabs; ++slab) {
        const uint32_t from = ring.slabs() + slab * slab_bytes;
        MultiplySlab<kOperand>(from + row * kSlabRowBytes, from + a_bytes + column * kSlabRowBytes,
                               sums);
      }
      if (step + p.stages < p.steps || kConditional) {
        ptx::FenceLoads();
        __syncwarp();
        if (lane == 0) ptx::Arrive(ring.free());
      }
    }

    // Store. Of each 16x8 piece, a lane has two neighbours in each of two rows.
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      const Sums& sum = sums[i / kAcross][i % kAcross];
      const int upper = tile_row + row + i / kAcross * 16 + lane / 4;
      const int left = tile_column + column + i % kAcross * 8 + lane % 4 * 2;
      Store<kOperand>(p, upper, left, {Settle(sum.x), Settle(sum.y)});
      Store<kOperand>(p, upper + 8, left, {Settle(sum.z), Settle(sum.w)});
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

template <DType kOperand, typename Sums, bool kConditional, size_t... kIndex>
constexpr auto Kernels(std::index_sequence<kIndex...>) {
  return std::array{&MultiplyTile<kOperand, Sums, kConditional, kWarpTiles[kIndex].rows,
                                  kWarpTiles[kIndex].columns, kWarpTiles[kIndex].slabs>...};
}

template <typename Sums, bool kConditional = false>
auto Kernels(DType operand) {
  constexpr std::make_index_sequence<kWarpTiles.size()> kAll;
  return operand == DType::kF16 ? Kernels<DType::kF16, Sums, kConditional>(kAll)
                                : Kernels<DType::kBF16, Sums, kConditional>(kAll);
}

}  // namespace

cudaError_t LoadMmaKernels(const DeviceLimits& limits) {
  for (const DType operand : {DType::kF16, DType::kBF16}) {
    for (const auto& kernels : {Kernels<float4>(operand), Kernels<float4, true>(operand),
                                Kernels<double4_16a>(operand)}) {
      for (const auto kernel : kernels) {
        const cudaError_t error = cudaFuncSetAttribute(
            kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_bytes);
        if (error != cudaSuccess) return error;
      }
    }
  }
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, AlignRows);
}

cudaError_t LaunchMmaKernel(const GemmArgs& args, const Tiling& tiling, const OperandMap& a,
                            const OperandMap& b, const Condition& condition, cudaStream_t stream) {
  const int steps = DivideUp(args.k, int64_t{tiling.warp().slabs} * kSlabDepth);
  const uintptr_t row_starts =
      reinterpret_cast<uintptr_t>(args.c) / ElementBytes(args.result) | args.c_stride;
  const int blocks_across =
      std::min<int64_t>(DivideUp(args.n, tiling.columns()), condition.blocks_across);
  const Params params{
      .b = static_cast<const uint16_t*>(args.b),
      .c = args.c,
      .c_stride = args.c_stride,
      .m = static_cast<int>(args.m),
      .n = static_cast<int>(args.n),
      .k = static_cast<int>(args.k),
      .tile_rows = tiling.rows(),
      .tile_columns = tiling.columns(),
      .stages = tiling.stages,
      .steps = steps,
      .copied_bytes = tiling.warp().slabs * (a.box_rows + b.box_rows) * kSlabRowBytes,
      .f32_result = args.result == DType::kF32,
      .aligned_pairs = row_starts % 2 == 0,
      .sweep_columns = blocks_across * tiling.columns(),
      .only_if = condition.only_if};
  const int64_t tiles_down = DivideUp(args.m, tiling.rows());
  cudaLaunchAttribute start_early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  start_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      .gridDim = dim3(std::min<int64_t>(tiles_down, kTilesPerGroup), blocks_across,
                      DivideUp(tiles_down, kTilesPerGroup)),
      .blockDim = dim3(kWarpSize, 1 + tiling.warps_down * tiling.warps_across),
      .dynamicSmemBytes = static_cast<size_t>(tiling.shared_bytes()),
      .stream = stream,
      .attrs = &start_early,
      .numAttrs = condition.only_if != nullptr ? 1U : 0U};
  const auto kernels = args.k > kMaxF32SumK           ? Kernels<double4_16a>(args.operand)
                       : condition.only_if != nullptr ? Kernels<float4, true>(args.operand)
                                                      : Kernels<float4>(args.operand);
  return cudaLaunchKernelEx(&config, kernels[tiling.kernel], a.map, b.map, params);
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
