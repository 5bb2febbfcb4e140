#ifndef WARPLINE_KERNELS_GEMM_ARITHMETIC_H_
#define WARPLINE_KERNELS_GEMM_ARITHMETIC_H_

#include <cstdint>

namespace warpline::kernels {

constexpr int64_t DivideUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t RoundUp(int64_t value, int64_t step) { return DivideUp(value, step) * step; }

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_ARITHMETIC_H_
