// The two ways to fill a stage. Both lay it out alike, and write zeros past the end of K. Rows past
// an operand's last may keep stale bits, which reach only sums that are not stored.
#ifndef WARPLINE_KERNELS_GEMM_MMA_COPY_CUH_
#define WARPLINE_KERNELS_GEMM_MMA_COPY_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/gemm/mma/kernel.h"
#include "kernels/gemm/mma/params.cuh"
#include "kernels/gemm/mma/ptx.cuh"
#include "kernels/gemm/mma/ring.cuh"

namespace warpline::kernels::mma {

// One thread asks the copy engine for whole slabs.
struct EngineCopier {
  static constexpr int kThreads = 1;
  static constexpr int kReleasesInWarp = 1;

  // For one thread, as early as it can.
  static __device__ void Prepare(const Params& p) {
    ptx::PrefetchMap(p.b_map);
    ptx::PrefetchMap(p.a_map);
  }

  // Whether this thread has work. `warp` counts the copying warps.
  static __device__ bool TakesPart(int warp) { return warp == 0 && ptx::Elect(); }

  // Starts filling the ring's stage from column `k` on, for the tile whose corner is at `row` and
  // `column`. The stage's "full" barrier says when it is done.
  template <int kSlabs>
  static __device__ void Fill(const Params& p, const Ring& ring, int row, int column, int k) {
    ptx::ArriveExpecting(ring.full(), p.copied_bytes);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const uint32_t to = ring.slabs() + slab * p.slab_bytes;
      ptx::CopyBox(to + p.b_offset, p.b_map, column, k + slab * kSlabDepth, ring.full());
      ptx::CopyBox(to, p.a_map, row, k + slab * kSlabDepth, ring.full());
    }
  }

  static __device__ void Finish() {}

  // For a multiplying warp that is done with a stage, whose "free" barrier this is.
  static __device__ void Release(uint32_t barrier) {
    __syncwarp();
    if (threadIdx.x == 0) ptx::Arrive(barrier);
  }
};

// The same for a GPU without a copy engine. Each thread copies one 16-byte piece of some rows.
class ThreadCopier {
 public:
  static constexpr int kThreads = kCopyingWarps * kWarpSize;
  // One lane could speak for its warp, but compute-sanitizer would then report races.
  static constexpr int kReleasesInWarp = kWarpSize;

  static __device__ void Prepare(const Params& /*p*/) {}
  static __device__ bool TakesPart(int /*warp*/) { return true; }

  template <int kSlabs>
  static __device__ void Fill(const Params& p, const Ring& ring, int row, int column, int k) {
    const int64_t stride = AlignedStride(p.k);
    CopyRows<kSlabs>(p, ring.slabs() + p.b_offset, p.b + column * stride,
                     min(p.tile_columns, p.n - column), k);
    CopyRows<kSlabs>(p, ring.slabs(), p.a + row * stride, min(p.tile_rows, p.m - row), k);
    ptx::ArriveAfterPieces(ring.full());
  }

  static __device__ void Finish() { ptx::WaitForAllPieces(); }
  static __device__ void Release(uint32_t barrier) { ptx::Arrive(barrier); }

 private:
  static constexpr int kPiecesInRow = kSlabRowBytes / 16;
  static constexpr int kRowsAtOnce = kThreads / kPiecesInRow;
  static_assert(kRowsAtOnce % 8 == 0, "all of a thread's rows must have the same swizzle");

  template <int kSlabs>
  static __device__ void CopyRows(const Params& p, uint32_t to, const uint16_t* from, int rows,
                                  int k) {
    const int thread = (threadIdx.y * kWarpSize + threadIdx.x) % kThreads;
    const int piece = thread % kPiecesInRow;
    const int64_t stride = AlignedStride(p.k);
    int row = thread / kPiecesInRow;
    k += 8 * piece;
    to += Swizzled(row, piece);
    from += row * stride + k;
    // A copy holds its address registers for a while, so it takes several sets to keep going.
#pragma unroll(4 / kSlabs)
    for (; row < rows; row += kRowsAtOnce) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::CopyPiece(to + slab * p.slab_bytes, from + slab * kSlabDepth,
                       k + slab * kSlabDepth < p.k);
      }
      to += kRowsAtOnce * kSlabRowBytes;
      from += kRowsAtOnce * stride;
    }
  }
};

using Copier = std::conditional_t<ptx::kHasCopyEngine, EngineCopier, ThreadCopier>;

}  // namespace warpline::kernels::mma

#endif  // WARPLINE_KERNELS_GEMM_MMA_COPY_CUH_
