// The raw totals of a row of logits, found without first knowing its maximum, so that a GPU reads
// the row only once. The row is cut into spans, each summed against its own maximum in f32, in an
// order that is the same on every back end. docs/sampling.md defines it.
#ifndef WARPLINE_KERNELS_SAMPLING_SPANS_H_
#define WARPLINE_KERNELS_SAMPLING_SPANS_H_

#include <cmath>
#include <cstdint>

#include "kernels/sampling/report.h"

namespace warpline::kernels::sampling {

// A span is this many tokens from a multiple of it on. The last one is padded with -inf.
inline constexpr int32_t kSpan = 1024;

// A span's token i is in column i % kSpanColumns. Each column is summed from its first token to its
// last. Then neighbouring columns are added in pairs, those sums in pairs, and so on.
inline constexpr int32_t kSpanColumns = 128;

// The nearest number from 0 to 1, or 0 for NaN.
WARPLINE_SHARED float ClampToUnit(float value) {
#ifdef __CUDA_ARCH__
  return __saturatef(value);
#else
  const float positive = value > 0 ? value : 0;
  return positive < 1 ? positive : 1;
#endif
}

// As Totals, for some tokens of a span.
struct SpanSums {
  // `max` is the span's. This is Weigher::Scaled in as few steps as a GPU can take, because the
  // pass that calls it must keep up with memory. Depths are in 64ths here: clamping to 1 takes no
  // step.
  WARPLINE_SHARED void Add(float logit, float max) {
    const float share =
        ClampToUnit((logit - max) * (static_cast<float>(M_LOG2E) / kLowestExponent));
    const float rounded = fmaf(share, kLowestExponent, kRounder);
    const float f = fmaf(share, kLowestExponent, kRounder - rounded);
    float power = fmaf(fmaf(kExp2C5, f, kExp2C4), f, kExp2C3);
    power = fmaf(fmaf(fmaf(power, f, kExp2C2), f, kExp2C1), f, 1);
    const auto weight =
        BitCast<float>(BitCast<uint32_t>(power) + (BitCast<uint32_t>(rounded) << 23));
    mass += weight;
    depth = fmaf(weight, share, depth);
  }

  WARPLINE_SHARED SpanSums operator+(const SpanSums& other) const {
    return {mass + other.mass, depth + other.depth};
  }

  // Adds a whole span, whose maximum is `max`, to the totals of the row that `weigher` is for.
  // That has no options.
  WARPLINE_SHARED void AddTo(Totals& totals, const Weigher& weigher, float max) const {
    const float factor = weigher.Scaled<true>(max) * 0x1p-40F;
    totals.mass += static_cast<uint64_t>(mass * factor);
    const float in_row = fmaf(mass, -weigher.Exponent(max), depth * -kLowestExponent);
    totals.depth += static_cast<uint64_t>(in_row * factor);
  }

  float mass = 0;
  float depth = 0;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_SPANS_H_
