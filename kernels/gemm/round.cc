#include "kernels/gemm/round.h"

#include <algorithm>
#include <cmath>

#include "tensor/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/round.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace warpline::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Ints = hn::ScalableTag<int32_t>;
using Bits = hn::Vec<Ints>;

// Highway's own conversions truncate on some processors, so these follow tensor/half.h.
template <int kDropped>
HWY_INLINE Bits DropBitsToNearestEven(Bits magnitude) {
  const Ints d;
  const Bits odd = hn::And(hn::ShiftRight<kDropped>(magnitude), hn::Set(d, 1));
  const Bits under_half = hn::Set(d, (1 << (kDropped - 1)) - 1);
  return hn::ShiftRight<kDropped>(hn::Add(hn::Add(magnitude, under_half), odd));
}

HWY_INLINE Bits ToF16(Bits magnitude) {
  const Ints d;
  const hn::RebindToFloat<Ints> floats;
  const Bits normal = DropBitsToNearestEven<13>(hn::Sub(magnitude, hn::Set(d, 112 << 23)));
  const auto shifted = hn::Add(hn::BitCast(floats, magnitude), hn::Set(floats, 0.5F));
  const Bits subnormal = hn::And(hn::BitCast(d, shifted), hn::Set(d, 0x7ff));
  return hn::IfThenElse(hn::Lt(magnitude, hn::Set(d, 113 << 23)), subnormal, normal);
}

std::optional<int64_t> Round(absl::Span<const float> values, DType dtype, uint16_t* out) {
  const Ints d;
  const hn::Rebind<uint16_t, Ints> halves;
  const int64_t lanes = hn::Lanes(d);
  const int64_t count = values.size();
  // The smallest magnitude that rounds to infinity.
  const int32_t limit = dtype == DType::kF16 ? 0x477ff000 : 0x7f7f8000;

  for (int64_t i = 0; i < count;) {
    if (i + lanes <= count) {
      const Bits bits = hn::BitCast(d, hn::LoadU(hn::RebindToFloat<Ints>(), &values[i]));
      const Bits magnitude = hn::And(bits, hn::Set(d, 0x7fffffff));
      if (hn::AllTrue(d, hn::Lt(magnitude, hn::Set(d, limit)))) {
        const Bits sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 0x8000));
        const Bits rounded =
            dtype == DType::kF16 ? ToF16(magnitude) : DropBitsToNearestEven<16>(magnitude);
        hn::StoreU(hn::DemoteTo(halves, hn::Or(sign, rounded)), halves, out + i);
        i += lanes;
        continue;
      }
    }
    out[i] = FloatToHalf(dtype, values[i]);
    if (std::isfinite(values[i]) && std::isinf(HalfToFloat(dtype, out[i]))) return i;
    ++i;
  }
  return std::nullopt;
}

bool AnyInfinite(absl::Span<const uint16_t> values, DType dtype) {
  const hn::ScalableTag<uint16_t> d;
  const uint16_t infinity = FloatToHalf(dtype, INFINITY);
  auto found = hn::FirstN(d, 0);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= values.size(); i += hn::Lanes(d)) {
    const auto magnitude = hn::And(hn::LoadU(d, &values[i]), hn::Set(d, 0x7fff));
    found = hn::Or(found, hn::Eq(magnitude, hn::Set(d, infinity)));
  }
  return !hn::AllFalse(d, found) ||
         std::any_of(values.begin() + i, values.end(),
                     [infinity](uint16_t bits) { return (bits & 0x7fff) == infinity; });
}

}  // namespace
}  // namespace warpline::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace warpline::kernels {

HWY_EXPORT(Round);
HWY_EXPORT(AnyInfinite);

std::optional<int64_t> RoundToHalf(absl::Span<const float> values, DType dtype, uint16_t* out) {
  return HWY_DYNAMIC_DISPATCH(Round)(values, dtype, out);
}

bool HasInfinity(absl::Span<const uint16_t> values, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(AnyInfinite)(values, dtype);
}

}  // namespace warpline::kernels
#endif
