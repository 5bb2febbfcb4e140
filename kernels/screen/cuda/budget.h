// A launch that falls back may take 1.7 times as long as the dense path. This works out how much of
// that allowance is left for scoring candidates before the fall comes to light.
//
// The times are in µs, fitted to screen_gpu.py on an H200. Where memory is slower, the fixed times
// count for less and the allowance is larger.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_BUDGET_H_
#define WARPLINE_KERNELS_SCREEN_CUDA_BUDGET_H_

#include <bit>

#include "kernels/screen/args.h"

namespace warpline::kernels::screen {

// Checking a guess takes about as long as scoring so many candidates.
inline constexpr int kChecksForGuess = 5;

class Budget {
 public:
  // `major` is that of the compute capability.
  Budget(const ScreenedHead& head, int rows, int bits, int major) {
    const double bytes_per_microsecond = major == 10 ? 8e6 : 4.67e6;  // A B200's, or an H200's.
    const double token = 2.0 * head.width / bytes_per_microsecond;
    const double reading = head.tokens * token;
    const double dense = 9 + reading * (1 + 0.0013 * rows) + 1.9e-6 * rows * head.tokens;
    // Rough's kernels are for powers of two.
    padded_rows_ = std::bit_ceil(static_cast<unsigned>(rows));
    const double rough = 5 + reading * (1.03 * bits / 16 + 0.001 * padded_rows_) +
                         1.7e-6 * padded_rows_ * head.tokens;
    spare_ = 0.69 * dense - rough - 8;
    first_candidate_ = 1 + 0.001 * head.width;
    each_candidate_ = 1.5 * token;
  }

  // How many can be scored in the time that is left.
  int candidates() const {
    return spare_ < first_candidate_ ? 0 : static_cast<int>(spare_ / each_candidate_);
  }

  // Whether a wrong one of so many guesses is found in time. With many rows the conditional GEMM is
  // slower than the usual one.
  bool Covers(int guesses) const {
    return spare_ >=
           first_candidate_ + kChecksForGuess * guesses * each_candidate_ + 0.11 * padded_rows_;
  }

 private:
  int padded_rows_;
  double spare_;
  double first_candidate_;
  double each_candidate_;
};

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_BUDGET_H_
