#ifndef WARPLINE_DTYPE_H_
#define WARPLINE_DTYPE_H_

#include <cstdint>

namespace warpline {

// Element types. The values are those of warpline.v1.DType.
enum class DType : int32_t { kF32 = 1, kF16 = 2, kBF16 = 3, kI32 = 4, kI64 = 5, kF64 = 6 };

constexpr int64_t ElementBytes(DType dtype) {
  if (dtype == DType::kF16 || dtype == DType::kBF16) return 2;
  return dtype == DType::kF32 || dtype == DType::kI32 ? 4 : 8;
}

constexpr const char* DTypeName(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "f32";
    case DType::kF16:
      return "f16";
    case DType::kBF16:
      return "bf16";
    case DType::kI32:
      return "i32";
    case DType::kI64:
      return "i64";
    case DType::kF64:
      return "f64";
  }
  return "unknown";
}

}  // namespace warpline

#endif  // WARPLINE_DTYPE_H_
