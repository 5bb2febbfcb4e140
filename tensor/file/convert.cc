#include "tensor/file/convert.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdlib>
#include <cstring>

#include "tensor/half.h"

namespace warpline {
namespace {

template <typename T>
T Load(const void* array, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void Store(void* array, int64_t index, T value) {
  std::memcpy(static_cast<char*>(array) + index * sizeof(T), &value, sizeof(T));
}

// Rounding to nearest on the way to a 16-bit type could land on a tie that the double was not on.
// Rounding to odd cannot.
float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || !std::isfinite(nearest)) return nearest;
  const uint32_t toward_zero =
      std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(value) ? 1 : 0);
  return std::bit_cast<float>(toward_zero | 1);
}
float RoundToOdd(float value) { return value; }

template <DType kType>
struct Half {
  explicit Half(auto value) : bits(FloatToHalf(kType, RoundToOdd(value))) {}
  Half() = default;

  uint16_t bits;
};

template <DType kType>
float Value(Half<kType> half) {
  return HalfToFloat(kType, half.bits);
}
auto Value(std::floating_point auto value) { return value; }

// Calls `visit` with a value of the C++ type for `dtype`, which must be a float type.
auto VisitFloat(DType dtype, auto visit) {
  if (dtype == DType::kF16) return visit(Half<DType::kF16>());
  if (dtype == DType::kBF16) return visit(Half<DType::kBF16>());
  if (dtype == DType::kF32) return visit(0.0F);
  if (dtype == DType::kF64) return visit(0.0);
  std::abort();
}

}  // namespace

std::optional<Misfit> ConvertFloats(DType from, const void* in, int64_t count, DType to,
                                    void* out) {
  return VisitFloat(from, [&]<typename From>(From /*type*/) {
    return VisitFloat(to, [&]<typename To>(To /*type*/) -> std::optional<Misfit> {
      for (int64_t i = 0; i < count; ++i) {
        const auto value = Value(Load<From>(in, i));
        const auto rounded = static_cast<To>(value);
        // Every type holds f16's range, so most values need no second look.
        if (std::abs(value) > 65504 && std::isfinite(value) && std::isinf(Value(rounded))) {
          return Misfit{i, value};
        }
        Store(out, i, rounded);
      }
      return std::nullopt;
    });
  });
}

bool AllZero(DType dtype, const void* data, int64_t count) {
  return VisitFloat(dtype, [&]<typename T>(T /*type*/) {
    for (int64_t i = 0; i < count; ++i) {
      if (Value(Load<T>(data, i)) != 0) return false;
    }
    return true;
  });
}

void WidenIntegers(bool is_unsigned, const void* in, int64_t count, void* out) {
  for (int64_t i = 0; i < count; ++i) {
    Store(out, i, is_unsigned ? int64_t{Load<uint32_t>(in, i)} : int64_t{Load<int32_t>(in, i)});
  }
}

void SwapBytes(DType dtype, void* data, int64_t count) {
  const int64_t size = ElementBytes(dtype);
  auto* element = static_cast<char*>(data);
  for (int64_t i = 0; i < count; ++i, element += size) std::reverse(element, element + size);
}

}  // namespace warpline
