#include "kernels/gemm/mma/tiling.h"

#include <algorithm>

#include "kernels/gemm/arithmetic.h"

namespace warpline::kernels {

Tiling ChooseTiling(int64_t m, int64_t n, const DeviceLimits& limits) {
  const int64_t share = DivideUp(n, limits.multiprocessors);
  Tiling tiling{};
  int budget = limits.shared_bytes;
  if (m <= 16 && share <= 64) {
    tiling = {0, 1, static_cast<int>(DivideUp(share, 8))};
  } else if (m <= 16) {
    tiling = {1, 1, 4};
    budget /= 2;
  } else if (m <= 64) {
    tiling = {2, static_cast<int>(DivideUp(m, 32)),
              static_cast<int>(std::min<int64_t>(4, DivideUp(share, 16)))};
  } else {
    tiling = {3, 2, 4};
  }
  tiling.stages = std::min(kMaxStages, (budget - kSlabAlignment) / tiling.stage_bytes());
  return tiling;
}

}  // namespace warpline::kernels
