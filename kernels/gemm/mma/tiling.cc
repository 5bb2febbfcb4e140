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

// From 33 rows. Its tiles are narrower, so that blocks which take several end closer together.
constexpr Tiling kForConditional = {3, 2, 2, 3};

// A tile of twice the size takes only kWidestCost times as long, but more of a last wave is idle.
constexpr Tiling kWidest = {5, 2, 4, 4};
constexpr double kWidestCost = 1.6;

int64_t Waves(int64_t m, int64_t n, const Tiling& tiling, const DeviceLimits& limits) {
  return DivideUp(DivideUp(m, tiling.rows()) * DivideUp(n, tiling.columns()),
                  limits.multiprocessors);
}

// With the stages that there is room for.
Tiling Fitted(Tiling tiling, const DeviceLimits& limits) {
  while (tiling.shared_bytes() > limits.shared_bytes) --tiling.stages;
  return tiling;
}

}  // namespace

Tiling ChooseTiling(int64_t m, int64_t n, const DeviceLimits& limits, Variant variant) {
  const auto waves = [&](const Tiling& tiling) { return Waves(m, n, tiling, limits); };
  for (const Tiling& wanted : kForOneWave) {
    const Tiling tiling = Fitted(wanted, limits);
    const bool half_empty = tiling.rows() >= 2 * std::max<int64_t>(m, 16);
    // With one stage, copying and multiplying would take turns.
    if (!half_empty && waves(tiling) == 1 && tiling.stages > 1) return tiling;
  }
  if (variant == Variant::kConditional && m > 32) return Fitted(kForConditional, limits);
  const Tiling& tiling = *std::find_if(std::begin(kForManyWaves), std::end(kForManyWaves) - 1,
                                       [m](const Tiling& t) { return m <= t.rows(); });
  const bool widest_pays = limits.has_groups && kWidest.warp().ExistsAs(variant) &&
                           tiling.rows() == kWidest.rows() &&
                           kWidestCost * waves(kWidest) < waves(tiling);
  return Fitted(widest_pays ? kWidest : tiling, limits);
}

int64_t RowsToLaunchApart(int64_t m, int64_t n, const DeviceLimits& limits, Variant variant) {
  constexpr int kTile = kWidest.rows();
  const int64_t last_rows = m % kTile;
  const bool is_timed_code = limits.has_groups && (variant == Variant::kPlain || Carries(variant));
  if (!is_timed_code || m < 2 * kTile || last_rows > kTile / 2) return 0;
  // Costs are in waves of square tiles, as timed on Hopper.
  const auto cost = [&](int64_t rows) {
    const Tiling tiling = ChooseTiling(rows, n, limits, variant);
    return Waves(rows, n, tiling, limits) * (tiling.kernel == kWidest.kernel ? kWidestCost : 1);
  };
  const double reading_b = 0.2 + 1.2 * n / kTile / limits.multiprocessors;
  return cost(m - last_rows) + reading_b < cost(m) ? last_rows : 0;
}

}  // namespace warpline::kernels
