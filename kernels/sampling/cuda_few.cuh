// Presents a few candidates to Draw, from the registers of one warp.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_FEW_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_FEW_CUH_

#include "kernels/sampling/cuda_block.cuh"
#include "kernels/sampling/draw.h"

namespace warpline::kernels::sampling {

// So many candidates fit in a warp.
inline constexpr int kFew = 128;
inline constexpr int kFewEach = kFew / 32;

// Up to kFew candidates in the registers of a warp, in order of position.
class FewTokens {
 public:
  // The block compares every pair of the `count` candidates, which ranks and orders them at once.
  // Those past the first k get no weight. `room` holds 2 kFew words of shared memory.
  __device__ FewTokens(const Key* candidates, int count, int k, const Weigher& weigher,
                       uint64_t* room) {
    // The fewer the candidates, the more threads share each one's comparisons.
    const int shift = __clz(max(count, 32) - 1) - __clz(kThreads - 1);
    const int index = Thread() >> shift;
    const int helper = Thread() - (index << shift);
    const Key key = candidates[min(index, count - 1)];
    const uint64_t weight = weigher.Weight(ValueOf(key));
    uint32_t rank_and_place = 0;
#pragma unroll 1
    for (int first = helper; first < count; first += 8 << shift) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // What lies past the candidates is still shared memory, and is not counted.
        const Key other = candidates[first + (i << shift)];
        const bool real = first + (i << shift) < count;
        if (real && other > key) rank_and_place += 1 << 16;
        if (real && PositionOf(other) < PositionOf(key)) rank_and_place += 1;
      }
    }
    rank_and_place = SumOverNeighbours(rank_and_place, shift);
    if (index < count && helper == 0) {
      room[rank_and_place & 0xffff] = key;
      room[kFew + (rank_and_place & 0xffff)] = rank_and_place >> 16 < k ? weight : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFewEach; ++i) {
      const int place = Thread() * kFewEach + i;
      keys_[i] = place < count ? room[place] : 0;
      weights_[i] = place < count ? room[kFew + place] : 0;
    }
  }

  // These two are for warp 0 alone. A cut never falls.
  __device__ uint64_t Weigh(Key cut) {
    sum_ = 0;
#pragma unroll
    for (int i = 0; i < kFewEach; ++i) sum_ += weights_[i] = keys_[i] >= cut ? weights_[i] : 0;
    return WarpSum(sum_);
  }

  __device__ Located Locate(uint64_t mass) const {
    uint64_t offset = mass - WarpPrefix(sum_);
    const int owner = __ffs(__ballot_sync(kAllLanes, offset < sum_)) - 1;
    Located own = {};
#pragma unroll
    for (int i = 0; i < kFewEach; ++i) {
      if (offset < weights_[i]) own = {keys_[i], weights_[i]};
      offset -= weights_[i];
    }
    return {__shfl_sync(kAllLanes, own.key, owner), __shfl_sync(kAllLanes, own.weight, owner)};
  }

 private:
  Key keys_[kFewEach];
  uint64_t weights_[kFewEach];
  uint64_t sum_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_FEW_CUH_
