#include "kernels/screen/cpu_products.h"

#include <hwy/cache_control.h>

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/screen/cpu_products.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace warpline::kernels::screen::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A tile's sums stay in registers.
constexpr int kTileTokens = 4;
constexpr int kTileRows = HWY_MAX_BYTES >= 64 ? 4 : 2;

// 512 products of codes fit an int32, and a vector has at least four of those.
constexpr int kSpan = 2048;

using Shorts = hn::CappedTag<int16_t, 32>;
using Ints = hn::RepartitionToWide<Shorts>;
using Floats = hn::Rebind<float, Ints>;

template <int kRows>
HWY_INLINE void MultiplyTile(const int8_t* codes, int bits, const int16_t* hidden, int width,
                             int token, float (*products)[kSegmentTokens]) {
  const Shorts d;
  const hn::Rebind<int8_t, Shorts> bytes;
  const auto mask = hn::Set(d, -CodesAlike(bits));
  codes += token * width;
  for (int first = 0; first < width; first += kSpan) {
    // Some processors keep the products of odd columns apart.
    hn::Vec<Ints> sums[kRows * kTileTokens];
    hn::Vec<Ints> more_sums[kRows * kTileTokens];
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kTileTokens; ++i) sums[i] = more_sums[i] = hn::Zero(Ints());
    for (int k = first; k < std::min(first + kSpan, width); k += hn::Lanes(d)) {
#pragma GCC unroll 4
      for (int j = 0; j < kTileTokens; ++j) {
        // The tile after the next is fetched in the order in which it lies in memory.
        hwy::Prefetch(codes + kTileTokens * (2 * width + k) + j * hn::Lanes(d));
        const auto right = hn::And(hn::PromoteTo(d, hn::LoadU(bytes, codes + j * width + k)), mask);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          const int at = i * kTileTokens + j;
          sums[at] = hn::ReorderWidenMulAccumulate(Ints(), hn::LoadU(d, hidden + i * width + k),
                                                   right, sums[at], more_sums[at]);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kTileTokens; ++i) {
      const auto lanes = hn::ConvertTo(Floats(), hn::RearrangeToOddPlusEven(sums[i], more_sums[i]));
      products[i / kTileTokens][token + i % kTileTokens] +=
          hn::GetLane(hn::SumOfLanes(Floats(), lanes));
    }
  }
}

template <int kRows = kTileRows>
void MultiplyStrip(const int8_t* codes, int bits, const int16_t* hidden, int rows, int width,
                   float (*products)[kSegmentTokens]) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyStrip<kRows - 1>(codes, bits, hidden, rows, width, products);
  }
  for (int token = 0; token < kSegmentTokens; token += kTileTokens) {
    MultiplyTile<kRows>(codes, bits, hidden, width, token, products);
  }
}

void Multiply(const int8_t* codes, int bits, const int16_t* hidden, int rows, int width,
              float (*products)[kSegmentTokens]) {
  for (int row = 0; row < rows; ++row) std::fill_n(products[row], kSegmentTokens, 0.0F);
  for (int row = 0; row < rows; row += kTileRows) {
    MultiplyStrip(codes, bits, hidden + row * width, rows - row, width, products + row);
  }
}

}  // namespace
}  // namespace warpline::kernels::screen::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace warpline::kernels::screen {

HWY_EXPORT(Multiply);

void MultiplySegment(const int8_t* codes, int bits, const int16_t* hidden, int rows, int width,
                     float (*products)[kSegmentTokens]) {
  HWY_DYNAMIC_DISPATCH(Multiply)(codes, bits, hidden, rows, width, products);
}

}  // namespace warpline::kernels::screen
#endif
