// How a head turns a GEMM's sum into a logit: cap * tanh(scale * (sum + bias) / cap), with each
// step left out when unset. Every operation is a single IEEE one, so all back ends give the same
// bits.
#ifndef WARPLINE_KERNELS_HEAD_TRANSFORM_H_
#define WARPLINE_KERNELS_HEAD_TRANSFORM_H_

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/shared.h"

namespace warpline::kernels {

struct HeadTransform {
  // A value for each token, or null. It is 16-byte aligned, in the memory of the device that runs
  // the launch. A GPU may read past its end, up to the next multiple of 16 bytes.
  const float* bias = nullptr;
  float scale = 1;  // Finite and above 0.
  float cap = 0;    // Finite and above 0, or 0 for none.

  WARPLINE_SHARED bool changes_sums() const { return bias != nullptr || scale != 1 || cap != 0; }
};

// The steps after the bias, which are the same for every token.
//
// A larger argument never gives a smaller result, so the largest logit of some tokens is that of
// their largest argument. NaN and infinities come out as they went in: a cap does not hide a sum
// that overflowed. Without a cap, the scale can overflow a finite argument.
//
// The result is within 6 units in the last place, for a cap from 2^-100 to 2^100 and an argument of
// tanh that is 0 or at least 2^-120 in size. It is never larger in size than the cap.
class ScaleAndCap {
 public:
  WARPLINE_SHARED explicit ScaleAndCap(const HeadTransform& head)
      : scale_(head.scale),
        cap_(head.cap),
        to_exponent_(cap_ == 0 ? 0 : fminf(static_cast<float>(2 * M_LOG2E) / cap_, FLT_MAX)) {}

  // tanh z = 1 / (1 + 2 / (e^2z - 1)). For z >= 0 each step of that keeps or reverses the order of
  // its input, and so does its rounded form, because rounding keeps order.
  WARPLINE_SHARED float operator()(float biased_sum) const {
    const float scaled = biased_sum * scale_;
    if (cap_ == 0 || !(fabsf(biased_sum) <= FLT_MAX)) return scaled;
    return copysignf(cap_ / fmaf(2, 1 / Grown(scaled), 1), scaled);
  }

#ifdef __CUDACC__
  // The same for several values, in place. A GPU's division tests its operands for extremes and
  // branches, which keeps the values from overlapping. Here one test serves them all.
  template <int kCount>
  __device__ void Apply(float (&values)[kCount]) const {
    bool moderate = (cap_ >= 0x1p-32F) & (cap_ <= 0x1p32F);
    for (const float value : values) moderate &= fabsf(value * scale_) * to_exponent_ >= 0x1p-40F;
    if (!moderate) {
      for (float& value : values) value = (*this)(value);
      return;
    }
    for (float& value : values) {
      const float scaled = value * scale_;
      const float divisor = fmaf(2, Reciprocal(Grown(scaled)), 1);
      const float inverse = Reciprocal(divisor);
      const float rough = cap_ * inverse;
      const float quotient = fmaf(inverse, fmaf(-divisor, rough, cap_), rough);
      value = fabsf(value) <= FLT_MAX ? copysignf(quotient, scaled) : scaled;
    }
  }
#endif

 private:
#ifdef __CUDACC__
  // The steps that the compiler takes for 1 / x, where x is far from overflow and underflow.
  __device__ static float Reciprocal(float x) {
    float rough = 0;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(x));
    return fmaf(rough, fmaf(-x, rough, 1), rough);
  }
#endif

  // e^2z - 1, for z = |scaled| / cap.
  WARPLINE_SHARED float Grown(float scaled) const {
    return Exp2Minus1(fminf(fabsf(scaled) * to_exponent_, kSaturated));
  }

  // From this exponent on, tanh rounds to 1.
  static constexpr float kSaturated = 26;

  // 2^x - 1 for x from 0 to kSaturated. The polynomial rises with the fraction because all its
  // terms are positive. It stays at or below 1, so the result does not fall where `whole` steps up.
  WARPLINE_SHARED static float Exp2Minus1(float x) {
    const float whole = floorf(x);
    const float f = x - whole;
    float p = fmaf(0.00020608716F, f, 0.001274674F);
    p = fmaf(fmaf(p, f, 0.009647107F), f, 0.05549804F);
    p = fmaf(fmaf(p, f, 0.2402269F), f, 0.6931472F) * f;
    // The addition leaves the exponent field of 2^whole in the low bits.
    const auto power = BitCast<float>(BitCast<uint32_t>(whole + (0x1p23F + 127)) << 23);
    return fmaf(power, p, power - 1);
  }

  float scale_;
  float cap_;
  float to_exponent_;
};

// The logit of `token`, whose GEMM sum is `sum`. It never falls as the sum rises, if the bias is
// finite.
WARPLINE_SHARED float HeadLogit(const HeadTransform& head, float sum, int64_t token) {
  return ScaleAndCap(head)(head.bias == nullptr ? sum : sum + head.bias[token]);
}

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_HEAD_TRANSFORM_H_
