#ifndef WARPLINE_KERNELS_GEMM_PLAN_PLAN_H_
#define WARPLINE_KERNELS_GEMM_PLAN_PLAN_H_

#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/gemm/arithmetic.h"

namespace warpline::kernels {

// The cuBLASLt algorithm to run for a shape, or none for our own kernel.
using GemmPlan = std::optional<cublasLtMatmulAlgo_t>;

// The values of M that share a plan.
struct RowBucket {
  int64_t first;
  int64_t last;
};

// Buckets are 8 wide up to 256, where cuBLASLt has a tile for each; then 16 to each doubling.
constexpr RowBucket BucketOf(int64_t m) {
  const int64_t width = std::max<int64_t>(8, std::bit_ceil(static_cast<uint64_t>(m)) / 32);
  const int64_t last = RoundUp(m, width);
  return {last - width + 1, last};
}

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_PLAN_PLAN_H_
