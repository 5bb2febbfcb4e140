#ifndef WARPLINE_DTYPE_H_
#define WARPLINE_DTYPE_H_

#include <cstdint>

namespace warpline {

// Element types.
enum class DType : int32_t {
  // These travel on the wire, and have the values of warpline.v1.DType.
  kF32 = 1,
  kF16 = 2,
  kBF16 = 3,
  kI32 = 4,
  // These occur only in files and in callers' memory. Their values leave room for new wire types.
  kI64 = 1001,
  kF64 = 1002,
  kBool = 1003,  // One byte, which is true unless it is zero.
};

struct DTypeTraits {
  enum class Kind { kUnknown, kFloat, kInteger, kBool };

  const char* name;
  int64_t bytes;
  Kind kind;
};

// The one table of element types. A number that names no type, as the wire may carry, has the name
// "unknown" and no size.
constexpr DTypeTraits TraitsOf(DType dtype) {
  using Kind = DTypeTraits::Kind;
  switch (dtype) {
    case DType::kF32:
      return {"f32", 4, Kind::kFloat};
    case DType::kF16:
      return {"f16", 2, Kind::kFloat};
    case DType::kBF16:
      return {"bf16", 2, Kind::kFloat};
    case DType::kI32:
      return {"i32", 4, Kind::kInteger};
    case DType::kI64:
      return {"i64", 8, Kind::kInteger};
    case DType::kF64:
      return {"f64", 8, Kind::kFloat};
    case DType::kBool:
      return {"bool", 1, Kind::kBool};
  }
  return {"unknown", 0, Kind::kUnknown};
}

constexpr const char* DTypeName(DType dtype) { return TraitsOf(dtype).name; }
constexpr int64_t ElementBytes(DType dtype) { return TraitsOf(dtype).bytes; }

constexpr bool IsFloat(DType dtype) { return TraitsOf(dtype).kind == DTypeTraits::Kind::kFloat; }
constexpr bool IsInteger(DType dtype) {
  return TraitsOf(dtype).kind == DTypeTraits::Kind::kInteger;
}
// f16 or bf16.
constexpr bool IsHalf(DType dtype) { return IsFloat(dtype) && ElementBytes(dtype) == 2; }

}  // namespace warpline

#endif  // WARPLINE_DTYPE_H_
