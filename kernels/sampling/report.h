// What a row reports beside its token, and the arithmetic of it, shared by both back ends. The sums
// here are of integers, so their order changes no bit. docs/sampling.md defines the results.
#ifndef WARPLINE_KERNELS_SAMPLING_REPORT_H_
#define WARPLINE_KERNELS_SAMPLING_REPORT_H_

#include <cmath>
#include <cstdint>

#include "kernels/sampling/args.h"
#include "kernels/sampling/draw.h"
#include "kernels/shared.h"

namespace warpline::kernels::sampling {

inline constexpr TokenLogprob kEmptyPlace = {-1, -INFINITY};

// ---- What a row asks for ----

WARPLINE_SHARED bool WantsLogprobs(const RowParams& row, LogprobsMode mode) {
  return row.mode == mode &&
         (row.task == RowTask::kScore || (row.task == RowTask::kDraw && row.top_logprobs >= 0));
}

WARPLINE_SHARED bool WantsKeptSet(const RowParams& row) {
  return row.task != RowTask::kTop && row.list_size >= 0;
}

// Whether the row must know exactly which tokens can be drawn. The draw itself never finds out.
WARPLINE_SHARED bool NeedsKeptSet(const RowParams& row) {
  return WantsKeptSet(row) || WantsLogprobs(row, LogprobsMode::kProcessed);
}

// Whether the row has a mask or edits that matter to it.
WARPLINE_SHARED bool UsesEdits(const RowParams& row) {
  return (row.edit_count > 0 || row.first_mask_word >= 0) &&
         (row.task != RowTask::kScore || NeedsKeptSet(row));
}

// One launch of a GPU reports on one distribution of each row, and lists tokens only as they are
// edited. So raw log-probabilities wait for a second launch if the first must find the row's kept
// set, if they include the top n of an edited row, or if the first has no room for them.
WARPLINE_SHARED bool NeedsSecondLaunch(const RowParams& row, bool defers_raw) {
  return WantsLogprobs(row, LogprobsMode::kRaw) &&
         (NeedsKeptSet(row) || (UsesEdits(row) && row.top_logprobs > 0) || defers_raw);
}

// A list of the best tokens may be empty, where a distribution may not.
WARPLINE_SHARED RowStatus StatusFor(const RowParams& row, RowStatus judged) {
  return row.task == RowTask::kTop && judged == RowStatus::kNoMass ? RowStatus::kOk : judged;
}

// ---- Logarithms ----

// The natural logarithm of a positive, normal number. Libraries differ in their last bit.
WARPLINE_SHARED double Log(double value) {
  const int64_t exponent = (BitCast<int64_t>(value) - BitCast<int64_t>(M_SQRT1_2)) >> 52;
  const auto mantissa = BitCast<double>(BitCast<int64_t>(value) - exponent * (int64_t{1} << 52));
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int odd = 13; odd > 0; odd -= 2) series = series * (s * s) + 2.0 / odd;
  return s * series + static_cast<double>(exponent) * M_LN2;
}

// log2 m = c1 s + c3 s^3 + ..., with s = (m - 1) / (m + 1).
inline constexpr float kLog2C1 = 2 * M_LOG2E;
inline constexpr float kLog2C3 = 2 * M_LOG2E / 3;
inline constexpr float kLog2C5 = 2 * M_LOG2E / 5;
inline constexpr float kLog2C7 = 2 * M_LOG2E / 7;
inline constexpr int32_t kSqrtHalfBits = 0x3f3504f3;

// A token's depth is log2(2^40 / weight). This finds it for probabilities, from the weight before
// it is truncated; a logit's depth is known before its weight is.
WARPLINE_SHARED float DepthOfWeight(float scaled) {
  const auto bits = BitCast<int32_t>(scaled);
  const int32_t exponent = (bits - kSqrtHalfBits) >> 23;
  const auto mantissa = BitCast<float>(bits - exponent * (1 << 23));
  const float s = (mantissa - 1) * (1 / (mantissa + 1));
  const float z = s * s;
  return static_cast<float>(kWeightBits - exponent) -
         s * (((kLog2C7 * z + kLog2C5) * z + kLog2C3) * z + kLog2C1);
}

// ---- Distributions ----

// Sums over the tokens that have weight, among some set.
struct Totals {
  // Adds a token, unless it is outside the set.
  WARPLINE_SHARED void Add(const Weigher& weigher, float value, bool in_set) {
    float scaled = weigher.logits ? weigher.Scaled<true>(value) : weigher.Scaled<false>(value);
    // Under 1 a number truncates to nothing anyway, which saves a step where only that can happen.
    const bool counts = in_set && scaled >= weigher.least;
    if (!in_set || (weigher.least != 1 && !counts)) scaled = 0;
    const float own_depth =
        weigher.logits ? -weigher.Exponent(value) : DepthOfWeight(fabsf(scaled));
    mass += static_cast<uint64_t>(scaled);
    depth += static_cast<uint64_t>(counts ? scaled * own_depth : scaled);
    count += counts ? 1 : 0;
  }

  uint64_t mass = 0;   // Of the weights.
  uint64_t depth = 0;  // Of each weight times its depth, which is below 2^40.
  int32_t count = 0;
};

// Whether a token can be drawn, given the cut that top-k and top-p make.
WARPLINE_SHARED bool IsKept(const Weigher& weigher, Key cut, Key key) {
  return key >= cut && weigher.Weight(ValueOf(key)) > 0;
}

// The distribution that has some totals.
class Distribution {
 public:
  WARPLINE_SHARED Distribution(const Weigher& weigher, const Totals& totals)
      : weigher_(weigher),
        totals_(totals),
        log_mass_(Log(static_cast<double>(totals.mass) * 0x1p-40)) {}

  WARPLINE_SHARED float Logprob(float value) const {
    if (weigher_.logits) {
      // Adding zero turns -0 into 0: which of the two a maximum finds depends on its order.
      const double below_max = (value - weigher_.max) + 0.0F;
      const double scaled = weigher_.divisor == 1 ? below_max : below_max / weigher_.divisor;
      return static_cast<float>(scaled - log_mass_);
    }
    if (value == 0) return -INFINITY;
    const double weight = static_cast<double>(value) * weigher_.boost * weigher_.scale;
    return static_cast<float>(Log(weight / static_cast<double>(totals_.mass)));
  }

  // In nats. A token's surprise is ln(mass / 2^40) plus ln 2 times its depth.
  WARPLINE_SHARED float Entropy() const {
    // The two terms would not quite cancel for a certain token whose weight is under 2^40.
    if (!weigher_.logits && totals_.mass == weigher_.Weight(weigher_.max)) return 0;
    const double mean_depth =
        static_cast<double>(totals_.depth) / static_cast<double>(totals_.mass);
    return fmaxf(static_cast<float>(log_mass_ + M_LN2 * mean_depth), 0);
  }

 private:
  Weigher weigher_;
  Totals totals_;
  double log_mass_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_REPORT_H_
