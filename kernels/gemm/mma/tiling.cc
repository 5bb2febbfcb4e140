#include "kernels/gemm/mma/tiling.h"

#include <algorithm>
#include <iterator>

#include "kernels/gemm/arithmetic.h"

namespace warpline::kernels {

namespace {

// {kernel, warps down, warps across, stages}, by the bytes that a block reads, fewest first. Four
// stages keep enough in flight to saturate memory; with more, they arrive out of order and the
// multiplying starts late.
constexpr Tiling kForOneWave[] = {{0, 1, 1, 4}, {0, 1, 2, 4}, {1, 1, 2, 4}, {0, 1, 3, 4},
                                  {1, 1, 3, 4}, {0, 1, 4, 4}, {1, 2, 2, 4}, {1, 1, 4, 4},
                                  {1, 2, 3, 4}, {3, 2, 2, 4}, {3, 2, 4, 4}};

// By rows. All but the last leave room for several blocks on a multiprocessor, so that one block's
// start and end hide behind the others' work.
constexpr Tiling kForManyWaves[] = {{2, 1, 2, 3}, {3, 1, 2, 2}, {4, 1, 4, 4}, {4, 2, 4, 6}};

// For 33 to 64 rows. Its tiles are narrower, so that blocks which take several end closer together.
constexpr Tiling kForConditional = {3, 2, 2, 3};

Tiling Preferred(int64_t m, int64_t n, int multiprocessors, bool conditional) {
  for (const Tiling& tiling : kForOneWave) {
    const bool half_empty = tiling.rows() >= 2 * std::max<int64_t>(m, 16);
    const int64_t blocks = DivideUp(m, tiling.rows()) * DivideUp(n, tiling.columns());
    if (!half_empty && blocks <= multiprocessors) return tiling;
  }
  if (conditional && m > 32 && m <= kForConditional.rows()) return kForConditional;
  return *std::find_if(std::begin(kForManyWaves), std::end(kForManyWaves) - 1,
                       [m](const Tiling& tiling) { return m <= tiling.rows(); });
}

}  // namespace

Tiling ChooseTiling(int64_t m, int64_t n, const DeviceLimits& limits, bool conditional) {
  Tiling tiling = Preferred(m, n, limits.multiprocessors, conditional);
  while (tiling.shared_bytes() > limits.shared_bytes) --tiling.stages;
  return tiling;
}

}  // namespace warpline::kernels
