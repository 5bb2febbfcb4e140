// Scalar conversions between f32 and the two 16-bit float types. Rounding is to nearest, ties to
// even; values past the largest finite one become infinity.
#ifndef WARPLINE_TENSOR_HALF_H_
#define WARPLINE_TENSOR_HALF_H_

#include <bit>
#include <cstdint>
#include <cstdlib>

#include "warpline/dtype.h"

namespace warpline {

constexpr float BF16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint16_t FloatToBF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

constexpr float F16ToFloat(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t magnitude = bits & 0x7fffU;
  if (magnitude >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | (magnitude << 13));
  if (magnitude >= 0x400) return std::bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
  return sign != 0 ? -subnormal : subnormal;
}

constexpr uint16_t FloatToF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00 | ((magnitude >> 13) & 0x3ff);
  if (magnitude >= 0x477ff000) return sign | 0x7c00;
  if (magnitude >= (113U << 23)) {
    return sign | ((magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13);
  }
  // One unit in the last place of 0.5 is f16's smallest subnormal, so the addition rounds for us.
  return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff);
}

// `dtype` is kF16 or kBF16. Any other is a bug in the caller, and ends the process.
constexpr float HalfToFloat(DType dtype, uint16_t bits) {
  if (dtype == DType::kF16) return F16ToFloat(bits);
  if (dtype == DType::kBF16) return BF16ToFloat(bits);
  std::abort();
}

constexpr uint16_t FloatToHalf(DType dtype, float value) {
  if (dtype == DType::kF16) return FloatToF16(value);
  if (dtype == DType::kBF16) return FloatToBF16(value);
  std::abort();
}

}  // namespace warpline

#endif  // WARPLINE_TENSOR_HALF_H_
