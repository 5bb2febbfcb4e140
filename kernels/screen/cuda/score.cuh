// The dense sums of a few tokens. Each is the chain of mma instructions that the GEMM's kernel
// runs: the hidden row on the left, the token on the right, and 16 columns at a time in order.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_SCORE_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_SCORE_CUH_

#include "kernels/screen/bar.h"
#include "kernels/screen/cuda/launch.h"
#include "kernels/screen/cuda/ptx.cuh"

namespace warpline::kernels::screen {

static_assert(kMaxScreenedWidth <= kMaxF32SumK, "the GEMM sums wider rows in another order");

// A warp scores this many tokens at once. It reads them in slices, which are made of 16-byte
// pieces.
inline constexpr int kScoredAtOnce = 8;
inline constexpr int kPieceColumns = 8;
inline constexpr int kSlicePieces = 16;
inline constexpr int kSliceColumns = kSlicePieces * kPieceColumns;
inline constexpr int kSlicesInRing = 5;

// A warp's shared memory. The spare piece puts the tokens' rows in different banks.
struct SliceRing {
  uint4 pieces[kSlicesInRing][kScoredAtOnce][kSlicePieces + 1];
};

// How many pieces of a hidden row ScoreCandidates reads. Those past its end must be zeros.
constexpr int HiddenPieces(int width) { return DivideUp(width, kSliceColumns) * kSlicePieces; }

// `hidden` is in shared memory. Lane i gets the `sum` of `candidates[i]`, for i below `count`. It
// may give up and return false once another block has set `*stop`, which is 16-byte aligned.
template <DType kOperand>
__device__ bool ScoreCandidates(const ScreenedHead& head, const uint4* hidden,
                                const Candidate* candidates, int count, const uint32_t* stop,
                                SliceRing& ring, float& sum) {
  const int lane = threadIdx.x % kWarpSize;
  const int width = head.width;

  // Each half of the warp copies every other token. What is absent arrives as zeros.
  constexpr int kCopies = kScoredAtOnce / 2;
  constexpr int kSlotBytes = sizeof(ring.pieces[0]);
  const int half = lane / kSlicePieces;
  const uint32_t copy_to = ptx::SharedAddress(&ring.pieces[0][half][lane % kSlicePieces]);
  int column = lane % kSlicePieces * kPieceColumns;
  const uint16_t* from[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i)
    from[i] = head.row(candidates[min(2 * i + half, count - 1)].token) + column;
  // A load of `*stop` would hold up the products, so it travels with every few slices.
  const uint4& stop_copy = ring.pieces[0][0][kSlicePieces];
  const auto copy_next_slice = [&](int slot) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      ptx::CopyPiece(copy_to + slot * kSlotBytes + 2 * i * sizeof(ring.pieces[0][0]), from[i],
                     column < width && 2 * i + half < count);
      from[i] += kSliceColumns;
    }
    if (slot == 0 && lane == 0) ptx::CopyPiece(ptx::SharedAddress(&stop_copy), stop, true);
    column += kSliceColumns;
    ptx::CommitPieces();
  };
#pragma unroll 1
  for (int slot = 0; slot < kSlicesInRing - 1; ++slot) copy_next_slice(slot);

  // All 16 rows of the left operand are the hidden row.
  uint32_t left_at = ptx::SharedAddress(hidden + half);
  const uint32_t right_at = ptx::SharedAddress(&ring.pieces[0][lane % 8][lane / 8]);
  float4 sums = {};
  int slot = 0;
  int spent_slot = kSlicesInRing - 1;
  bool stopped = false;
  for (int slice = 0; slice * kSliceColumns < width && !stopped;
       ++slice, left_at += kSlicePieces * 16) {
    uint4 left[kSlicePieces / 2];
    uint4 right[kSlicePieces / 4];
    ptx::WaitForPieces<kSlicesInRing - 2>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSlicePieces / 2; ++i) {
      if (i % 2 == 0) right[i / 2] = ptx::LoadMatrices(right_at + slot * kSlotBytes + 32 * i);
      left[i] = ptx::LoadMatrices(left_at + 32 * i);
    }
    stopped = __any_sync(~0U, slot == 0 && stop_copy.x != 0);
    copy_next_slice(spent_slot);
#pragma unroll
    for (int i = 0; i < kSlicePieces / 4; ++i) {
      ptx::MultiplyAdd<kOperand>(sums, left[2 * i], right[i].x, right[i].y);
      ptx::MultiplyAdd<kOperand>(sums, left[2 * i + 1], right[i].z, right[i].w);
    }
    spent_slot = slot;
    slot = slot + 1 == kSlicesInRing ? 0 : slot + 1;
  }
  ptx::WaitForPieces<0>();
  __syncwarp();
  const float even = __shfl_sync(~0U, sums.x, lane / 2);
  const float odd = __shfl_sync(~0U, sums.y, lane / 2);
  // The GEMM adds its sum to a total of zero, which turns -0 into 0.
  sum = __fadd_rn(0, lane % 2 == 0 ? even : odd);
  return !stopped;
}

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_SCORE_CUH_
