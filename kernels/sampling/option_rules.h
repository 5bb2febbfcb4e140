// What each numeric option may be, and where it goes. The checks on the host and those that the
// Python library runs on a GPU both follow these rules.
#ifndef WARPLINE_KERNELS_SAMPLING_OPTION_RULES_H_
#define WARPLINE_KERNELS_SAMPLING_OPTION_RULES_H_

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/sampling/options.h"
#include "kernels/shared.h"

namespace warpline::kernels {

struct FloatOption {
  WARPLINE_SHARED bool Accepts(float value) const { return value >= low && value <= high; }
  // Adding zero turns -0 into 0, for kernels that compare bits.
  WARPLINE_SHARED void Set(RowParams& row, float value) const { row.*param = value + 0.0F; }

  const char* name;
  absl::Span<const float> SamplingOptions::* values;
  float RowParams::* param;
  float low;
  float high;
  const char* expected;
  bool logits_only;
};

inline constexpr FloatOption kFloatOptions[] = {
    {"top_p", &SamplingOptions::top_p, &RowParams::top_p, 0, INFINITY, "at least 0", false},
    {"min_p", &SamplingOptions::min_p, &RowParams::min_p, 0, 1, "0 to 1", false},
    {"temperature", &SamplingOptions::temperature, &RowParams::temperature, 0, FLT_MAX,
     "a finite value of at least 0", true},
    {"repetition_penalty", &SamplingOptions::repetition_penalty, &RowParams::repetition_penalty,
     FLT_TRUE_MIN, FLT_MAX, "a finite value above 0", true},
    {"frequency_penalty", &SamplingOptions::frequency_penalty, &RowParams::frequency_penalty,
     -FLT_MAX, FLT_MAX, "a finite value", true},
    {"presence_penalty", &SamplingOptions::presence_penalty, &RowParams::presence_penalty, -FLT_MAX,
     FLT_MAX, "a finite value", true},
};

// RowParams::top_k for any number that a caller gives.
WARPLINE_SHARED int32_t TopKParam(int64_t k, int64_t vocabulary) {
  return k > 0 && k < vocabulary ? static_cast<int32_t>(k) : 0;
}

// A bias is finite or -inf.
WARPLINE_SHARED bool IsBias(float value) { return value <= FLT_MAX; }

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SAMPLING_OPTION_RULES_H_
