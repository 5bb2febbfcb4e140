// What a launch will probably cost, from the head's shape and the rows' options. The model is a
// Gaussian head. Language models' own leave about as many candidates, or fewer.
#ifndef WARPLINE_KERNELS_SCREEN_FORECAST_H_
#define WARPLINE_KERNELS_SCREEN_FORECAST_H_

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "kernels/screen/args.h"
#include "kernels/screen/bar.h"

namespace warpline::kernels::screen {

// Min-p sets a bar of its own, whatever k is.
inline bool HasMinP(const RowParams& row) { return row.task != RowTask::kTop && row.min_p > 0; }

// Of all the rows together, of which there is at least one.
inline double ExpectedCandidates(const ScreenedHead& head, std::span<const RowParams> rows,
                                 int bits) {
  constexpr int kKeptByMinP = 50;
  double kept = 0;
  for (const RowParams& row : rows) {
    const int k = ScreenedTopK(row);
    kept += HasMinP(row) && (k == 0 || k > kKeptByMinP) ? kKeptByMinP : std::max(k, 1);
  }
  const auto count = static_cast<double>(rows.size());
  // Both are in standard deviations of a row's sums: how high the last kept token is, and how far
  // below that a candidate can be.
  const double rarity = 2 * std::log(std::max(head.tokens * count / kept, 8.0));
  const double bar = std::sqrt(rarity - std::log(2 * std::numbers::pi * rarity));
  const double margin = 0.0085 * CodesAlike(bits) * (std::sqrt(head.width) + 5);
  const auto share_above = [](double z) { return std::erfc(z / std::numbers::sqrt2); };
  return kept * share_above(bar - margin) / share_above(bar);
}

// Whether the shape and the options let a launch get by without the dense path, on a usual head.
inline bool LikelyToScreen(const ScreenedHead& head, std::span<const RowParams> rows,
                           int64_t candidate_limit = kMaxVocabulary) {
  if (!CanScreen(head.tokens, head.width) || rows.size() > kMaxScreenedRows) return false;
  for (const RowParams& row : rows) {
    if (!ScreenServes(row)) return false;
    // The bar for top-k comes from k different segments.
    if (!HasMinP(row) && 2 * ScreenedTopK(row) > head.format().segments()) return false;
  }
  // Near the limit little is saved, and chance may take a launch over it.
  return rows.empty() || ExpectedCandidates(head, rows, kCodeBits) <=
                             0.75 * std::min<int64_t>(candidate_limit, CandidateLimit(head));
}

// Whether a GPU should write only 16 bits of each bound. That pays once the whole ones would crowd
// its L2 cache, unless the sampler is then likely to need a row of f32.
inline bool WantsShortBounds(const ScreenedHead& head, std::span<const RowParams> rows) {
  return rows.size() > 8 && std::ssize(rows) * head.tokens >= 2'400'000 &&
         std::ranges::all_of(rows, [](const RowParams& row) {
           return WantsOnlyToken(row) && (HasMinP(row) || ScreenedTopK(row) <= 100);
         });
}

// The bits with which a GPU should finish soonest. If it is not told the rows, it plays safe.
inline int QuickestBits(const ScreenedHead& head, std::span<const RowParams> rows) {
  if (rows.empty()) return kCodeBits;
  // Scattered rows of 16 bits are slower to read than the screen. With more hidden rows they count
  // for more still, since all wait for the one that has the most.
  const int64_t per_candidate = 32 + std::ssize(rows) / 4;
  const auto cost = [&](int bits) {
    return head.tokens * bits + per_candidate * ExpectedCandidates(head, rows, bits);
  };
  int bits = kCodeBits;
  while (bits > kFewestBits && cost(bits - 1) < cost(bits)) --bits;
  return bits;
}

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_FORECAST_H_
