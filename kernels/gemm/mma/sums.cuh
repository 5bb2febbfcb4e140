// The two ways for a warp to sum its share of a tile of C. Both give the same bits.
#ifndef WARPLINE_KERNELS_GEMM_MMA_SUMS_CUH_
#define WARPLINE_KERNELS_GEMM_MMA_SUMS_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/gemm/mma/copy.cuh"
#include "kernels/gemm/mma/group.cuh"
#include "kernels/gemm/mma/params.cuh"
#include "kernels/gemm/mma/ptx.cuh"
#include "kernels/gemm/mma/ring.cuh"
#include "kernels/gemm/mma/tiling.h"

namespace warpline::kernels::mma {

// A carried sum is kept at three levels. Tensor cores truncate each term to about the precision of
// the sum that they add it to, so they sum only a short run of terms; before Hopper they keep one
// bit less. A few runs are added up in f32, and that subtotal is carried into the total.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr int kLongestRun = 32;
#else
inline constexpr int kLongestRun = 64;
#endif
inline constexpr int kRunsInSubtotal = 8;

__device__ constexpr int TermsInRun(Variant variant) {
  return variant == Variant::kCarriedOften ? kLongestRun / 2 : kLongestRun;
}

// Moves `sum` into `total`, all but the part that `total` has no bits for (Kahan's summation).
__device__ inline void Carry(float& sum, float& total) {
  const float moved = (total + sum) - total;
  // An infinity or a NaN stays where it is.
  if (!isfinite(moved)) return;
  total += moved;
  sum -= moved;
}

// kDown by kAcross pieces of 16x8. Of each, a lane has two neighbours in each of two rows.
template <Variant kVariant, int kDownPieces, int kAcrossPieces>
struct Sums {
  static constexpr int kDown = kDownPieces;
  static constexpr int kAcross = kAcrossPieces;
  using Piece = std::conditional_t<kVariant == Variant::kF64, double4_16a, float4>;

  int row;  // Where the first piece lies in the tile.
  int column;
  Piece pieces[kDown][kAcross] = {};
  // The rest is for a carried sum, whose `pieces` hold the latest run.
  float4 subtotals[kDown][kAcross] = {};
  float4 totals[kDown][kAcross] = {};
  int runs = 0;

  __device__ void EndRun() {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      const Piece& run = pieces[i / kAcross][i % kAcross];
      float4& sum = subtotals[i / kAcross][i % kAcross];
      sum = {sum.x + run.x, sum.y + run.y, sum.z + run.z, sum.w + run.w};
    }
    if (__builtin_expect(++runs % kRunsInSubtotal == 0, 0)) CarryAll();
  }

  // This also ends the sum. A second carry changes no result, so it does not matter that some
  // tilings add more zeros past the end of K than others.
  __device__ void CarryAll() {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      float4& sum = subtotals[i / kAcross][i % kAcross];
      float4& total = totals[i / kAcross][i % kAcross];
      Carry(sum.x, total.x);
      Carry(sum.y, total.y);
      Carry(sum.z, total.z);
      Carry(sum.w, total.w);
    }
  }

  // The lane's two neighbours in the upper or lower half of a piece. Adding the total, even if
  // nothing was carried, also turns -0 into 0.
  __device__ float2 Result(int down, int across, bool lower) const {
    const float4& total = totals[down][across];
    const auto finish = [&](const auto& sum) -> float2 {
      if (lower) return {static_cast<float>(sum.z) + total.z, static_cast<float>(sum.w) + total.w};
      return {static_cast<float>(sum.x) + total.x, static_cast<float>(sum.y) + total.y};
    };
    return Carries(kVariant) ? finish(subtotals[down][across]) : finish(pieces[down][across]);
  }
};

// Adds 32 terms, from the 16-byte `piece` on. The warp's rows of A start at `a`, and of B at `b`.
template <DType kOperand, Variant kVariant, int kDown, int kAcross>
__device__ void Add32Terms(uint32_t a, uint32_t b, int piece,
                           Sums<kVariant, kDown, kAcross>& sums) {
  const int lane = threadIdx.x;
  uint4 right[kAcross];
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
    right[j] = ptx::LoadMatrices(b + Swizzled(lane % 8, piece + lane / 8) + 8 * j * kSlabRowBytes);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const uint4 left = ptx::LoadMatrices(a + Swizzled(lane % 16, piece + 2 * half + lane / 16) +
                                           16 * i * kSlabRowBytes);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        ptx::MultiplyAdd<kOperand>(sums.pieces[i][j], left, half == 0 ? right[j].x : right[j].z,
                                   half == 0 ? right[j].y : right[j].w);
      }
    }
    if constexpr (Carries(kVariant)) {
      if ((8 * piece + 16 * half + 16) % TermsInRun(kVariant) != 0) continue;
      sums.EndRun();
#pragma unroll
      for (int i = 0; i < kDown * kAcross; ++i) sums.pieces[i / kAcross][i % kAcross] = {};
    }
  }
}

// Walks all of K, on any GPU.
template <DType kOperand, Variant kVariant, int kWarpRows, int kWarpColumns, int kSlabs>
__device__ auto SumAlone(const Params& p, Ring& ring, int warp) {
  // Unrolled, the code for f64 sums would run out of registers.
  constexpr bool kUnrolls = kVariant != Variant::kF64;
  const int warps_across = p.tile_columns / kWarpColumns;
  Sums<kVariant, kWarpRows / 16, kWarpColumns / 8> sums{warp / warps_across * kWarpRows,
                                                        warp % warps_across * kWarpColumns};
  for (int step = 0; step < p.steps; ++step, ring.Advance()) {
    ptx::Wait(ring.full(), ring.parity());
#pragma unroll(kUnrolls ? kSlabs : 1)
    for (int slab = 0; slab < kSlabs; ++slab) {
      const uint32_t a = ring.slabs() + slab * p.slab_bytes;
      const uint32_t b = a + p.b_offset;
#pragma unroll(kUnrolls ? 2 : 1)
      for (int k = 0; k < kSlabDepth; k += 32) {
        Add32Terms<kOperand>(a + sums.row * kSlabRowBytes, b + sums.column * kSlabRowBytes, k / 8,
                             sums);
      }
    }
    if (step + p.stages < p.steps || kVariant == Variant::kConditional) {
      ptx::FenceLoads();
      Copier::Release(ring.free());
    }
  }
  if constexpr (Carries(kVariant)) sums.CarryAll();
  return sums;
}

// The same on Hopper, where four warps side by side pool their 64 rows. Each then has 16 of the
// rows, and all of the columns.
template <DType kOperand, Variant kVariant, int kWarpColumns>
__device__ auto SumInGroup(const Params& p, Ring& ring, int warp) {
  Sums<kVariant, 1, kGroupWarps * kWarpColumns / 8> sums{16 * warp, 0};
  constexpr bool kCarried = Carries(kVariant);
  const int own = warp / kGroupWarps;
  // Two groups take turns, so that one multiplies while the other adds. That gains about 2%.
  const bool in_turns = kCarried && p.multiplying_warps > kGroupWarps;
  if (in_turns && own == 1) group::PassTurn(own);
  uint32_t earlier_stage = 0;
  for (int step = 0; step < p.steps; ++step, ring.Advance()) {
    ptx::Wait(ring.full(), ring.parity());
    const uint32_t a = ring.slabs() + own * kGroupRows * kSlabRowBytes;
    const uint32_t b = ring.slabs() + p.b_offset;
    if constexpr (kCarried) {
      constexpr int kTerms = TermsInRun(kVariant);
#pragma unroll
      for (int first = 0; first < kSlabDepth; first += kTerms) {
        if (in_turns) group::WaitForTurn(own);
        group::StartTerms<kOperand, /*kFromZero=*/true, kTerms>(sums.pieces[0], a, b, first);
        if (in_turns) group::PassTurn(own);
        group::WaitForTerms<0>(sums.pieces[0]);
        if (first + kTerms == kSlabDepth) Copier::Release(ring.free());
        sums.EndRun();
      }
    } else {
      group::StartTerms<kOperand, /*kFromZero=*/false, kSlabDepth>(sums.pieces[0], a, b, 0);
      group::WaitForTerms<1>(sums.pieces[0]);
      if (step > 0) Copier::Release(earlier_stage);
      earlier_stage = ring.free();
    }
  }
  if (in_turns && own == 0) group::WaitForTurn(own);
  if constexpr (kCarried) {
    sums.CarryAll();
  } else {
    group::WaitForTerms<0>(sums.pieces[0]);
  }
  return sums;
}

}  // namespace warpline::kernels::mma

#endif  // WARPLINE_KERNELS_GEMM_MMA_SUMS_CUH_
