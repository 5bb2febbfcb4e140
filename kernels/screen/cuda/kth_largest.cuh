// The largest and the k-th largest of the integers that a block's threads hold. Every thread makes
// each call.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_KTH_LARGEST_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_KTH_LARGEST_CUH_

#include <cstdint>

#include "kernels/screen/cuda/launch.h"

namespace warpline::kernels::screen {

// The k-th is found to three bytes of four, which lowers a float by at most 2^-15 of its size.
inline constexpr int kDigits = 3;
inline constexpr int kBins = 256;

// Shared memory for one call of KthLargest.
struct Histograms {
  // A barrier has to follow.
  __device__ void Clear() {
    static_assert(kBins == kThreads);
    for (auto& histogram : bins) histogram[threadIdx.x] = 0;
  }

  // A spare bin takes the values that an earlier digit has ruled out, which saves a branch.
  alignas(16) uint32_t bins[kDigits][kBins + 4];
};

// `largest` is in shared memory, and may be read after a barrier.
template <int kCount>
__device__ void RaiseToLargest(uint32_t& largest, const uint32_t (&values)[kCount]) {
  uint32_t own = 0;
  for (const uint32_t value : values) own = max(own, value);
  own = __reduce_max_sync(~0U, own);
  if (threadIdx.x % kWarpSize == 0) atomicMax(&largest, own);
}

// A radix selection, of which every warp follows every step. It has barriers.
template <int kCount>
__device__ uint32_t KthLargest(const uint32_t (&values)[kCount], uint32_t k,
                               Histograms& histograms) {
  const int lane = threadIdx.x % kWarpSize;
  uint32_t prefix = 0;
#pragma unroll 1
  for (int digit = 0; digit < kDigits; ++digit) {
    const int shift = 24 - 8 * digit;
    uint32_t* histogram = histograms.bins[digit];
    for (const uint32_t value : values) {
      atomicAdd(histogram + min((value >> shift) - prefix * kBins, kBins), 1);
    }
    __syncthreads();

    // A lane has eight bins. It counts the values in them and in all higher ones.
    constexpr int kOwn = kBins / kWarpSize;
    uint32_t bins[kOwn];
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) own += bins[i] = histogram[lane * kOwn + i];
    uint32_t reached = own;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t higher = __shfl_down_sync(~0U, reached, distance);
      if (lane + distance < kWarpSize) reached += higher;
    }
    const int owner = __popc(__ballot_sync(~0U, reached >= k)) - 1;
    uint32_t above = reached - own;
    int bin = kOwn - 1;
#pragma unroll
    for (int i = kOwn - 1; i > 0; --i) {
      if (bin != i || above + bins[i] >= k) continue;
      above += bins[i];
      --bin;
    }
    prefix = prefix * kBins + owner * kOwn + __shfl_sync(~0U, bin, owner);
    k -= __shfl_sync(~0U, above, owner);
  }
  return prefix << (32 - 8 * kDigits);
}

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_KTH_LARGEST_CUH_
