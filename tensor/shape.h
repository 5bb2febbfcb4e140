#ifndef WARPLINE_TENSOR_SHAPE_H_
#define WARPLINE_TENSOR_SHAPE_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "warpline/dtype.h"

namespace warpline {

// "[8, 4096]". Dimensions after the eighth are left out.
std::string ShapeText(absl::Span<const int64_t> shape);

// The size of a dense tensor. INVALID_ARGUMENT for a negative dimension or a size past 2^63.
absl::StatusOr<int64_t> TensorBytes(DType dtype, absl::Span<const int64_t> shape);

}  // namespace warpline

#endif  // WARPLINE_TENSOR_SHAPE_H_
