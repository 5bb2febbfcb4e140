#include "kernels/sampling/cpu_passes.h"

#include <algorithm>
#include <bit>

#include "kernels/sampling/spans.h"
#include "tensor/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/sampling/cpu_passes.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace warpline::kernels::sampling::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, 16>;
using Ints = hn::RebindToSigned<Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;

void Widen(DType dtype, const uint16_t* halves, std::span<float> out) {
  const Floats d;
  const Ints di;
  size_t i = 0;
  for (; i + Lanes(d) <= out.size(); i += Lanes(d)) {
    const auto high = hn::ShiftLeft<16>(PromoteTo(di, LoadU(Halves(), halves + i)));
    auto value = hn::BitCast(d, high);
    if (dtype == DType::kF16) {
      // Highway's own conversion turns infinity and NaN into numbers on some targets.
      const auto bits = hn::ShiftRight<3>(high & Set(di, 0x7fff0000));
      const auto normal = hn::BitCast(d, bits + Set(di, 112 << 23));
      const auto subnormal = ConvertTo(d, bits) * Set(d, 0x1p-37F);
      const auto special = hn::BitCast(d, bits | Set(di, 0x7f800000));
      const auto finite = IfThenElse(normal < Set(d, 0x1p-14F), subnormal, normal);
      value = CopySignToAbs(IfThenElse(normal < Set(d, 0x1p16F), finite, special), value);
    }
    StoreU(value, d, &out[i]);
  }
  for (; i < out.size(); ++i) out[i] = HalfToFloat(dtype, halves[i]);
}

Extremes FindExtremes(std::span<const float> values) {
  const Floats d;
  auto low = Set(d, INFINITY);
  auto high = Set(d, -INFINITY);
  auto numbers = low == low;  // NOLINT(misc-redundant-expression)
  size_t i = 0;
  for (; i + 2 * Lanes(d) <= values.size(); i += 2 * Lanes(d)) {
    const auto a = LoadU(d, &values[i]);
    const auto b = LoadU(d, &values[i + Lanes(d)]);
    low = Min(low, Min(a, b));
    high = Max(high, Max(a, b));
    numbers = AndNot(Or(IsNaN(a), IsNaN(b)), numbers);
  }
  Extremes found = {GetLane(MinOfLanes(d, low)), GetLane(MaxOfLanes(d, high))};
  bool nan = !AllTrue(d, numbers);
  for (const float value : values.subspan(i)) {
    found = {std::min(found.min, value), std::max(found.max, value)};
    nan |= std::isnan(value);
  }
  return {found.min, nan ? NAN : found.max};
}

void FindGroupMaxima(std::span<const float> values, std::span<float> groups) {
  const Floats d;
  std::ranges::fill(groups, -INFINITY);
  for (; values.size() >= groups.size(); values = values.subspan(groups.size())) {
    for (size_t i = 0; i < groups.size(); i += Lanes(d)) {
      StoreU(Max(LoadU(d, &groups[i]), LoadU(d, &values[i])), d, &groups[i]);
    }
  }
}

int32_t CollectAbove(std::span<const float> values, float bar, int32_t& position,
                     std::span<Key> keys) {
  const Floats d;
  size_t count = 0;
  size_t i = position;
  for (; i + Lanes(d) <= values.size() && count + Lanes(d) <= keys.size(); i += Lanes(d)) {
    const auto above = LoadU(d, &values[i]) > Set(d, bar);
    if (AllFalse(d, above)) continue;
    uint8_t bytes[8] = {};
    StoreMaskBits(d, above, bytes);
    for (uint32_t bits = bytes[0] | bytes[1] << 8; bits != 0; bits &= bits - 1) {
      const size_t at = i + std::countr_zero(bits);
      keys[count++] = MakeKey(values[at], at);
    }
  }
  for (; i < values.size() && count < keys.size(); ++i) {
    if (values[i] > bar) keys[count++] = MakeKey(values[i], i);
  }
  position = i;
  return count;
}

// Weigher::Exponent, lane by lane.
HWY_INLINE hn::Vec<Floats> Exponent(const Weigher& weigher, hn::Vec<Floats> logit) {
  const Floats d;
  return Max((logit - Set(d, weigher.max)) * Set(d, weigher.boost) * Set(d, weigher.scale),
             Set(d, kLowestExponent));
}

// Weigher::Scaled, lane by lane.
HWY_INLINE hn::Vec<Floats> Scaled(const Weigher& weigher, hn::Vec<Floats> value) {
  const Floats d;
  const Ints di;
  if (!weigher.logits) return value * Set(d, weigher.boost) * Set(d, weigher.scale);
  const auto t = Exponent(weigher, value);
  const auto rounded = t + Set(d, kRounder);
  const auto f = t - (rounded - Set(d, kRounder));
  auto power = (Set(d, kExp2C5) * f + Set(d, kExp2C4)) * f + Set(d, kExp2C3);
  power = ((power * f + Set(d, kExp2C2)) * f + Set(d, kExp2C1)) * f + Set(d, 1.0F);
  return hn::BitCast(d, hn::BitCast(di, power) + hn::ShiftLeft<23>(hn::BitCast(di, rounded)));
}

// DepthOfWeight, lane by lane.
HWY_INLINE hn::Vec<Floats> DepthOfWeights(hn::Vec<Floats> scaled) {
  const Floats d;
  const Ints di;
  const auto one = Set(d, 1.0F);
  const auto bits = hn::BitCast(di, scaled);
  const auto exponent = hn::ShiftRight<23>(bits - Set(di, kSqrtHalfBits));
  const auto mantissa = hn::BitCast(d, bits - hn::ShiftLeft<23>(exponent));
  const auto s = (mantissa - one) * (one / (mantissa + one));
  const auto z = s * s;
  const auto series =
      ((Set(d, kLog2C7) * z + Set(d, kLog2C5)) * z + Set(d, kLog2C3)) * z + Set(d, kLog2C1);
  return ConvertTo(d, Set(di, kWeightBits) - exponent) - s * series;
}

// The weights, not yet truncated, of the values from position `first` on; 0 for those below `cut`.
HWY_INLINE hn::Vec<Floats> WeightsFrom(const Weigher& weigher, Key cut, hn::Vec<Floats> value,
                                       size_t first) {
  const Floats d;
  const auto cut_value = Set(d, ValueOf(cut));
  const auto tied = And(value == cut_value, Iota(d, first) <= Set(d, PositionOf(cut)));
  const auto scaled = Scaled(weigher, value);
  return IfThenElseZero(And(Or(value > cut_value, tied), scaled >= Set(d, weigher.least)), scaled);
}

// Truncates and adds up to kCpuBlock numbers of at most 2^40. Each is summed as two 20-bit halves,
// which 32-bit lanes can hold.
class BlockSum {
 public:
  HWY_INLINE BlockSum() : highs_(Zero(Ints())), lows_(Zero(Ints())) {}

  HWY_INLINE void Add(hn::Vec<Floats> terms) {
    const Floats d;
    const auto high = ConvertTo(Ints(), terms * Set(d, 0x1p-20F));
    highs_ = highs_ + high;
    lows_ = lows_ + ConvertTo(Ints(), terms - ConvertTo(d, high) * Set(d, 0x1p20F));
  }

  HWY_INLINE uint64_t Total() const {
    const uint64_t high = GetLane(SumOfLanes(Ints(), highs_));
    return (high << 20) + GetLane(SumOfLanes(Ints(), lows_));
  }

 private:
  hn::Vec<Ints> highs_;
  hn::Vec<Ints> lows_;
};

void WeighBlocks(std::span<const float> values, const Weigher& weigher, Key cut, uint64_t* masses) {
  const Floats d;
  for (size_t i = 0; i < values.size();) {
    const size_t end = std::min(i + kCpuBlock, values.size());
    BlockSum sum;
    for (; i + Lanes(d) <= end; i += Lanes(d)) {
      sum.Add(WeightsFrom(weigher, cut, LoadU(d, &values[i]), i));
    }
    uint64_t mass = sum.Total();
    for (; i < end; ++i) mass += MakeKey(values[i], i) >= cut ? weigher.Weight(values[i]) : 0;
    *masses++ = mass;
  }
}

Totals SumTokens(std::span<const float> values, const Weigher& weigher, Key cut) {
  const Floats d;
  Totals totals;
  for (size_t i = 0; i < values.size();) {
    const size_t end = std::min(i + kCpuBlock, values.size());
    BlockSum mass;
    BlockSum depth;
    for (; i + Lanes(d) <= end; i += Lanes(d)) {
      const auto value = LoadU(d, &values[i]);
      const auto weight = WeightsFrom(weigher, cut, value, i);
      mass.Add(weight);
      depth.Add(weight * (weigher.logits ? Abs(Exponent(weigher, value)) : DepthOfWeights(weight)));
      totals.count += CountTrue(d, weight > Zero(d));
    }
    totals.mass += mass.Total();
    totals.depth += depth.Total();
    for (; i < end; ++i) totals.Add(weigher, values[i], MakeKey(values[i], i) >= cut);
  }
  return totals;
}

// Highway fuses a multiply with an add only on some processors, so the compiler makes these
// vectors.
HWY_FLATTEN SpanSums SumSpan(const float* logits, float max) {
  SpanSums columns[kSpanColumns];
  for (int32_t i = 0; i < kSpanColumns; ++i) {
    SpanSums column;
#pragma GCC unroll 8
    for (int32_t at = 0; at < kSpan; at += kSpanColumns) column.Add(logits[at + i], max);
    columns[i] = column;
  }
  for (size_t count = kSpanColumns / 2; count > 0; count /= 2) {
    for (size_t i = 0; i < count; ++i) columns[i] = columns[2 * i] + columns[2 * i + 1];
  }
  return columns[0];
}

Totals SumSpans(std::span<const float> logits, const Weigher& weigher) {
  Totals totals;
  float padded[kSpan];
  for (size_t first = 0; first < logits.size(); first += kSpan) {
    std::span span = logits.subspan(first, std::min<size_t>(kSpan, logits.size() - first));
    if (span.size() < kSpan) {
      std::fill(std::ranges::copy(span, padded).out, padded + kSpan, -INFINITY);
      span = padded;
    }
    const float max = FindExtremes(span).max;
    SumSpan(span.data(), max).AddTo(totals, weigher, max);
  }
  return totals;
}

}  // namespace warpline::kernels::sampling::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace warpline::kernels::sampling {

HWY_EXPORT(Widen);
HWY_EXPORT(FindExtremes);
HWY_EXPORT(FindGroupMaxima);
HWY_EXPORT(CollectAbove);
HWY_EXPORT(WeighBlocks);
HWY_EXPORT(SumTokens);
HWY_EXPORT(SumSpans);

void Widen(DType dtype, const uint16_t* halves, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(Widen)(dtype, halves, out);
}

Extremes FindExtremes(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(FindExtremes)(values);
}

void FindGroupMaxima(std::span<const float> values, std::span<float> groups) {
  HWY_DYNAMIC_DISPATCH(FindGroupMaxima)(values, groups);
}

int32_t CollectAbove(std::span<const float> values, float bar, int32_t& position,
                     std::span<Key> keys) {
  return HWY_DYNAMIC_DISPATCH(CollectAbove)(values, bar, position, keys);
}

void WeighBlocks(std::span<const float> values, const Weigher& weigher, Key cut, uint64_t* masses) {
  HWY_DYNAMIC_DISPATCH(WeighBlocks)(values, weigher, cut, masses);
}

Totals SumTokens(std::span<const float> values, const Weigher& weigher, Key cut) {
  return HWY_DYNAMIC_DISPATCH(SumTokens)(values, weigher, cut);
}

Totals SumSpans(std::span<const float> logits, const Weigher& weigher) {
  return HWY_DYNAMIC_DISPATCH(SumSpans)(logits, weigher);
}

}  // namespace warpline::kernels::sampling
#endif
