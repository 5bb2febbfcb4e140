#ifndef WARPLINE_KERNELS_SCREEN_FORECAST_H_
#define WARPLINE_KERNELS_SCREEN_FORECAST_H_

#include <span>

#include "kernels/screen/args.h"
#include "kernels/screen/bar.h"

namespace warpline::kernels::screen {

// Whether the shape and the options let a launch get by without the dense path, on a usual head.
inline bool LikelyToScreen(const ScreenedHead& head, std::span<const RowParams> rows) {
  // Language models leave two or three candidates for each token that can matter.
  constexpr int kCandidatesPerToken = 4;
  if (!CanScreen(head.tokens, head.width) || rows.size() > kMaxScreenedRows) return false;
  int64_t candidates = 0;
  for (const RowParams& row : rows) {
    if (!ScreenServes(row)) return false;
    // Min-p sets a bar of its own, whatever k is.
    if (row.task != RowTask::kTop && row.min_p > 0) continue;
    // The bar for top-k comes from k different segments.
    if (2 * ScreenedTopK(row) > head.format().segments()) return false;
    candidates += kCandidatesPerToken * ScreenedTopK(row);
  }
  return candidates <= CandidateLimit(head);
}

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_FORECAST_H_
