#ifndef WARPLINE_KERNELS_GEMM_ROUND_H_
#define WARPLINE_KERNELS_GEMM_ROUND_H_

#include <cstdint>
#include <optional>

#include "absl/types/span.h"
#include "warpline/dtype.h"

namespace warpline::kernels {

// Rounds `values` to `dtype` (kF16 or kBF16) on the host, as FloatToHalf does. Returns the index
// of the first finite value that does not fit, after which `out` is unspecified.
std::optional<int64_t> RoundToHalf(absl::Span<const float> values, DType dtype, uint16_t* out);

// Whether any of these values of `dtype` (kF16 or kBF16) is infinite.
bool HasInfinity(absl::Span<const uint16_t> values, DType dtype);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_ROUND_H_
