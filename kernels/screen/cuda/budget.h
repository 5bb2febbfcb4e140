// A launch that falls back may take 1.7 times as long as the dense path. This works out how much of
// that allowance is left for scoring candidates before the fall comes to light.
//
// The times are in µs, fitted to screen_gpu.py on an H200. Where memory is slower, the fixed times
// count for less and the allowance is larger.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_BUDGET_H_
#define WARPLINE_KERNELS_SCREEN_CUDA_BUDGET_H_

#include "kernels/screen/args.h"

namespace warpline::kernels::screen {

// 0 if the screen alone takes too long. `major` is that of the compute capability.
inline int AffordableCandidates(const ScreenedHead& head, int rows, int bits, int major) {
  const double bytes_per_microsecond = major == 10 ? 8e6 : 4.67e6;  // A B200's, or an H200's.
  const double token = 2.0 * head.width / bytes_per_microsecond;
  const double reading = head.tokens * token;
  const double sums = 1e-6 * rows * head.tokens;
  const double dense = 9 + reading * (1 + 0.0013 * rows) + 1.9 * sums;
  const double rough = 5 + reading * (1.03 * bits / 16 + 0.001 * rows) + 1.7 * sums;
  const double spare = 0.69 * dense - rough - 8;
  // Scoring even one token takes this long. Many are read at two thirds of the usual speed.
  const double least = 1 + 0.001 * head.width;
  return spare < least ? 0 : static_cast<int>(spare / (1.5 * token));
}

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_BUDGET_H_
