// How the threads of a warp or a block cooperate. Unless it says otherwise, a function is called by
// every thread of its scope.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_BLOCK_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_BLOCK_CUH_

#include <array>
#include <cstdint>

#include "kernels/sampling/cuda_layout.h"

namespace warpline::kernels::sampling {

inline constexpr int kWarps = kThreads / 32;
inline constexpr uint32_t kAllLanes = 0xffffffff;

__device__ inline int Thread() { return threadIdx.x; }
__device__ inline int Lane() { return threadIdx.x % 32; }
__device__ inline int Warp() { return threadIdx.x / 32; }

__device__ inline uint32_t WarpSum(uint32_t value) { return __reduce_add_sync(kAllLanes, value); }

// The instruction adds 32 bits, so the value goes in three parts that leave room for the carries.
__device__ inline uint64_t WarpSum(uint64_t value) {
  const auto part = [&](int shift) {
    return uint64_t{WarpSum(static_cast<uint32_t>(value >> shift) & 0xffffff)} << shift;
  };
  return part(0) + part(24) + part(48);
}

// The sum over each 2^`bits` neighbouring lanes, which are at most 8.
__device__ inline uint32_t SumOverNeighbours(uint32_t value, int bits) {
#pragma unroll
  for (int step = 0; step < 3; ++step) {
    const uint32_t theirs = __shfl_xor_sync(kAllLanes, value, 1 << step);
    if (step < bits) value += theirs;
  }
  return value;
}

// The sum over the lanes before this one.
template <typename T>
__device__ T WarpPrefix(T value) {
  T sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T other = __shfl_up_sync(kAllLanes, sum, distance);
    if (Lane() >= distance) sum += other;
  }
  return sum - value;
}

// `at(index)` for an index below kCount, a power of two. Registers cannot be indexed, so this
// chooses among all of them, a bit at a time. For any one thread.
template <int kCount, int kFirst = 0, typename At>
__device__ auto Choose(uint32_t index, At at) {
  if constexpr (kCount == 1) {
    return at(kFirst);
  } else {
    const auto low = Choose<kCount / 2, kFirst>(index, at);
    const auto high = Choose<kCount / 2, kFirst + kCount / 2>(index, at);
    return (index & kCount / 2) != 0 ? high : low;
  }
}

// Takes a slot of a list for each set bit of `bits`, and calls `write(slot, bit)`. `size` is in
// shared memory. For any one thread.
template <typename Write>
__device__ void Append(uint32_t bits, int& size, Write write) {
  if (bits == 0) return;
  // threadIdx.y is 0. If the compiler saw one address, it would first add across the warp, which
  // takes longer than the few lanes that come here do.
  for (int slot = atomicAdd(&size + threadIdx.y, __popc(bits)); bits != 0; ++slot) {
    const int bit = 31 - __clz(bits);
    bits ^= 1U << bit;
    write(slot, bit);
  }
}

// Where a point falls among amounts laid end to end.
template <typename T>
struct Hit {
  int index;
  T offset;  // Of the point within that amount.
  T amount;
};

template <typename T>
struct RulerScratch {
  T warp_sums[kWarps];
  Hit<T> hit;
};

// A block's amounts laid end to end, kEach to a thread. Making one and each Find cost a barrier,
// and a barrier must separate two that are made on the same scratch.
template <typename T, int kEach>
class Ruler {
 public:
  __device__ void Lay(RulerScratch<T>& scratch, const std::array<T, kEach>& amounts) {
    amounts_ = amounts;
    const T warp_sum = WarpSum(OwnSum());
    if (Lane() == 0) scratch.warp_sums[Warp()] = warp_sum;
    __syncthreads();
    const T theirs = Lane() < kWarps ? scratch.warp_sums[Lane()] : 0;
    length_ = WarpSum(theirs);
    warp_start_ = WarpSum(Lane() < Warp() ? theirs : 0);
    warp_length_ = warp_sum;
  }

  __device__ T length() const { return length_; }

  // `point` is below length().
  __device__ Hit<T> Find(RulerScratch<T>& scratch, T point) const {
    // Offsets wrap around when the point lies before the start, and so fail the tests.
    T offset = point - warp_start_;
    if (offset < warp_length_) {
      offset -= WarpPrefix(OwnSum());
      Hit<T> hit = {};
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (offset < amounts_[i]) hit = {Thread() * kEach + i, offset, amounts_[i]};
        offset -= amounts_[i];
      }
      if (hit.amount != 0) scratch.hit = hit;
    }
    __syncthreads();
    return scratch.hit;
  }

 private:
  __device__ T OwnSum() const {
    T sum = 0;
    for (const T amount : amounts_) sum += amount;
    return sum;
  }

  std::array<T, kEach> amounts_;
  T warp_start_;
  T warp_length_;
  T length_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_BLOCK_CUH_
