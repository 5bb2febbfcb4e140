#ifndef WARPLINE_KERNELS_GEMM_PLAN_PLAN_H_
#define WARPLINE_KERNELS_GEMM_PLAN_PLAN_H_

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/gemm/args.h"
#include "kernels/gemm/arithmetic.h"

namespace warpline::kernels {

struct CublasPlan {
  cublasLtMatmulAlgo_t algorithm;
  int64_t padded_rows = 0;  // A smaller M is run as this many rows.
  bool needs_workspace = true;
};

// How to run a shape. None means our own kernel.
using GemmPlan = std::optional<CublasPlan>;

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

// The sizes to which M may be padded; those past `row_capacity` are zero. A
// tile that hangs over the end of A slows cuBLASLt's kernels down by as much as a third.
constexpr std::array<int64_t, 3> PaddingsOf(const GemmArgs& shape) {
  const int64_t last = BucketOf(shape.m).last;
  std::array<int64_t, 3> paddings = {last, RoundUp(last, 64), RoundUp(last, 128)};
  for (int64_t& rows : paddings) rows = rows <= shape.row_capacity ? rows : 0;
  return paddings;
}

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_PLAN_PLAN_H_
