#include "tensor/shape.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace warpline {

std::string ShapeText(absl::Span<const int64_t> shape) {
  constexpr size_t kShown = 8;
  return absl::StrCat("[", absl::StrJoin(shape.subspan(0, kShown), ", "),
                      shape.size() > kShown ? ", ...]" : "]");
}

absl::StatusOr<int64_t> TensorBytes(DType dtype, absl::Span<const int64_t> shape) {
  int64_t bytes = ElementBytes(dtype);
  for (const int64_t size : shape) {
    if (size < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("shape ", ShapeText(shape), " has a negative size"));
    }
    if (__builtin_mul_overflow(bytes, size, &bytes)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "shape ", ShapeText(shape), " of ", DTypeName(dtype), " overflows a 64-bit byte count"));
    }
  }
  return bytes;
}

}  // namespace warpline
