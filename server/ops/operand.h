// Checks on the tensors of a request, and their one copy into a lane's buffer.
#ifndef WARPLINE_SERVER_OPS_OPERAND_H_
#define WARPLINE_SERVER_OPS_OPERAND_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "server/base/errors.h"
#include "server/ops/payload.h"
#include "server/store/weights.h"

namespace warpline::server {

// The most rows, and the most columns, of any tensor in a request.
inline constexpr int64_t kMaxDimension = int64_t{1} << 20;

inline constexpr DType kFloatTypes[] = {DType::kF32, DType::kF16, DType::kBF16};

// "[8, 4096]".
std::string Dimensions(const Matrix& matrix);

// `dtype` is a wire value, and may be anything. Errors start with `field`.
absl::StatusOr<DType> CheckDType(absl::string_view field, int dtype,
                                 absl::Span<const DType> allowed);
absl::StatusOr<Matrix> CheckMatrix(absl::string_view field, DType dtype,
                                   absl::Span<const int64_t> shape);

// What rounding did to a run of values.
struct Rounding {
  bool had_values = false;   // Some were not zero.
  bool kept_values = false;  // Some still are not.
};

// A tensor, or a run of its elements, where the caller put it.
struct Operand : Matrix {
  absl::string_view field;  // A literal, for errors.
  Payload data;
  int64_t first_element = 0;  // Where `data` starts in the tensor.
  uint64_t first_row = 0;     // Where the rows start in a tensor that the caller cut.

  // Copies elements of `data` to `out`, reading each once. `as` is `dtype`, or the half type to
  // round f32 to, which fails for a finite value that does not fit.
  absl::StatusOr<Rounding> CopyElements(int64_t first, int64_t count, DType as,
                                        std::byte* out) const;
  // The same for whole rows. Rounding one to nothing but zeros is an error too.
  absl::Status CopyRows(int64_t first, int64_t count, DType as, std::byte* out) const;
};

absl::StatusOr<Operand> CheckOperand(absl::string_view field, const v1::Tensor& tensor,
                                     const Payloads& payloads,
                                     absl::Span<const DType> allowed = kFloatTypes);

// For a payload, or room for a result, that must be exactly `matrix`.
absl::Status CheckSize(absl::string_view field, const Matrix& matrix, int64_t bytes);

// The half type in which `a` times the transpose of `b` is computed, if they can be multiplied.
absl::StatusOr<DType> CheckProduct(const Operand& a, absl::string_view b_field, const Matrix& b);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_OPERAND_H_
