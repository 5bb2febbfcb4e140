// How a row's upper bounds travel from Rough to Exact, in the row's own room for sums.
//
// Whole ones are f32, so the sampler can read the row as it stands. With many rows, writing them
// takes up to a quarter of a launch. Short ones are the first 16 bits of a bound less the row's
// base, and fill half the room. They cost few more candidates, since segments keep their whole
// bounds.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_BOUNDS_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_BOUNDS_CUH_

#include <array>
#include <cstdint>

#include "kernels/shared.h"

namespace warpline::kernels::screen {

using FourFloats = std::array<float, 4>;

__device__ inline FourFloats LoadFour(const float* aligned) {
  const float4 four = *reinterpret_cast<const float4*>(aligned);
  return {four.x, four.y, four.z, four.w};
}

// `first` is a multiple of 4, and stands for four tokens.
struct RowBounds {
  __device__ void Store(int first, const FourFloats& uppers) const {
    if (!is_short) {
      *reinterpret_cast<float4*>(room + first) = {uppers[0], uppers[1], uppers[2], uppers[3]};
      return;
    }
    const auto bits = [&](int i) { return BitCast<uint32_t>(__fsub_ru(uppers[i], base)); };
    *reinterpret_cast<uint2*>(room + first / 2) = {__byte_perm(bits(0), bits(1), 0x7632),
                                                   __byte_perm(bits(2), bits(3), 0x7632)};
  }

  // Apart from Widen, so that several can be under way at once.
  __device__ uint4 Fetch(int first) const {
    if (!is_short) return *reinterpret_cast<const uint4*>(room + first);
    const uint2 pairs = *reinterpret_cast<const uint2*>(room + first / 2);
    return {pairs.x, pairs.y, 0, 0};
  }

  // None is lower than the one given to Store. Infinity may become NaN, which also passes any bar.
  __device__ FourFloats Widen(uint4 stored) const {
    if (!is_short) return BitCast<FourFloats>(stored);
    const auto largest_with = [&](uint32_t high) {
      return __fadd_ru(BitCast<float>(high << 16 | (high >> 15 == 0 ? 0xffff : 0)), base);
    };
    return {largest_with(stored.x & 0xffff), largest_with(stored.x >> 16),
            largest_with(stored.y & 0xffff), largest_with(stored.y >> 16)};
  }

  __device__ float Of(int token) const {
    const FourFloats four = Widen(Fetch(token / 4 * 4));
    return token % 4 < 2 ? (token % 2 == 0 ? four[0] : four[1])
                         : (token % 2 == 0 ? four[2] : four[3]);
  }

  float* room;
  float base;
  bool is_short;
};

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_BOUNDS_CUH_
