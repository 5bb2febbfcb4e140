#ifndef WARPLINE_KERNELS_SCREEN_CPU_PRODUCTS_H_
#define WARPLINE_KERNELS_SCREEN_CPU_PRODUCTS_H_

#include <cstdint>

#include "kernels/screen/format.h"

namespace warpline::kernels::screen {

// Multiplies the first `bits` of a segment's codes by the codes of `rows` hidden rows. Both are
// row-major, and `width` is whole chunks. The integer sums are exact; adding them up in f32 rounds
// 12 times at most.
void MultiplySegment(const int8_t* codes, int bits, const int16_t* hidden, int rows, int width,
                     float (*products)[kSegmentTokens]);

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CPU_PRODUCTS_H_
