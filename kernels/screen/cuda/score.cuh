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

// Half a slice, in a warp's registers.
template <DType kOperand>
class HalfSlice {
 public:
  static constexpr int kBytes = kSlicePieces / 2 * 16;  // Of a row.

  __device__ void Load(uint32_t left_at, uint32_t right_at) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i % 2 == 0) right_[i / 2] = ptx::LoadMatrices(right_at + 32 * i);
      left_[i] = ptx::LoadMatrices(left_at + 32 * i);
    }
  }

  __device__ void AddTo(float4& sums) const {
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      ptx::MultiplyAdd<kOperand>(sums, left_[2 * i], right_[i].x, right_[i].y);
      ptx::MultiplyAdd<kOperand>(sums, left_[2 * i + 1], right_[i].z, right_[i].w);
    }
  }

 private:
  static constexpr int kSteps = kBytes / 32;

  uint4 left_[kSteps];
  uint4 right_[kSteps / 2];
};

// How many pieces of a hidden row ScoreTokens reads. Those past its end must be zeros.
constexpr int HiddenPieces(int width) { return DivideUp(width, kSliceColumns) * kSlicePieces; }

// `hidden` is in shared memory. Each lane names a `token`, and the first `count` get its `sum`. It
// may give up and return false once another block has set `*stop`, which is 16-byte aligned.
template <DType kOperand>
__device__ bool ScoreTokens(const ScreenedHead& head, const uint4* hidden, int token, int count,
                            const uint32_t* stop, SliceRing& ring, float& sum) {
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
  for (int i = 0; i < kCopies; ++i) {
    from[i] = head.row(__shfl_sync(~0U, token, 2 * i + half)) + column;
  }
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
  for (int slot = 0; slot < kSlicesInRing; ++slot) copy_next_slice(slot);

  // All 16 rows of the left operand are the hidden row.
  uint32_t left_at = ptx::SharedAddress(hidden + half);
  const uint32_t right_at = ptx::SharedAddress(&ring.pieces[0][lane % 8][lane / 8]);
  // Each product waits for the one before, so one half of a slice loads while the other multiplies.
  HalfSlice<kOperand> front;
  HalfSlice<kOperand> back;
  ptx::WaitForPieces<kSlicesInRing - 1>();
  __syncwarp();
  front.Load(left_at, right_at);
  float4 sums = {};
  bool stopped = false;
#pragma unroll 1
  for (int slot = 0, slices = DivideUp(width, kSliceColumns); slices > 0 && !stopped; --slices) {
    back.Load(left_at + back.kBytes, right_at + slot * kSlotBytes + back.kBytes);
    const bool stops = slot == 0 && stop_copy.x != 0;
    front.AddTo(sums);
    ptx::WaitForPieces<kSlicesInRing - 2>();
    __syncwarp();
    const int spent_slot = slot;
    slot = slot + 1 == kSlicesInRing ? 0 : slot + 1;
    if (slices > 1) left_at += 2 * back.kBytes;
    front.Load(left_at, right_at + slot * kSlotBytes);
    copy_next_slice(spent_slot);
    back.AddTo(sums);
    stopped = __any_sync(~0U, stops);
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
