#include "server/ops/operand.h"

#include <algorithm>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "kernels/gemm/round.h"
#include "tensor/file/convert.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

// Slices end in the middle of elements, so f32 values pass through a block that stays in the cache.
constexpr int64_t kBlock = 4096;

// Rounds `count` elements of f32, and tells `on_run` what became of each `run` of them in turn.
absl::Status Round(const Operand& operand, int64_t first, int64_t count, int64_t run, DType as,
                   uint16_t* out, absl::FunctionRef<absl::Status(Rounding)> on_run) {
  float block[kBlock];
  Rounding rounding;
  for (int64_t done = 0; done < count; done += kBlock) {
    const int64_t size = std::min(kBlock, count - done);
    operand.data.CopyTo((first + done) * sizeof(float), size * sizeof(float), block);
    if (const auto unfit = kernels::RoundToHalf(absl::MakeConstSpan(block, size), as, out + done)) {
      const int64_t element = operand.first_element + first + done + *unfit;
      // The value itself stays out, since errors are logged and tensors never are.
      return Invalid(
          operand.field, ": the value at row ", operand.first_row + element / operand.columns,
          ", column ", element % operand.columns, " does not fit ", DTypeName(as),
          as == DType::kF16 ? ", whose largest is 65504; scale it down or use bf16" : "");
    }
    for (int64_t at = 0, length = 0; at < size; at += length) {
      length = std::min(size - at, run - (done + at) % run);
      rounding.kept_values = rounding.kept_values || !AllZero(as, out + done + at, length);
      rounding.had_values =
          rounding.had_values || rounding.kept_values || !AllZero(DType::kF32, block + at, length);
      if ((done + at + length) % run == 0)
        WARPLINE_RETURN_IF_ERROR(on_run(std::exchange(rounding, {})));
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string Dimensions(const Matrix& matrix) { return ShapeText({matrix.rows, matrix.columns}); }

absl::StatusOr<DType> CheckDType(absl::string_view field, int dtype,
                                 absl::Span<const DType> allowed) {
  const auto given = static_cast<DType>(dtype);
  if (std::ranges::find(allowed, given) != allowed.end()) return given;
  std::string name = DTypeName(given);
  if (name == "unknown") name = dtype == 0 ? "unset" : absl::StrCat(dtype);
  return Invalid(
      field, ": dtype is ", name, "; expected ",
      absl::StrJoin(allowed, " or ", [](std::string* out, DType one) { *out += DTypeName(one); }));
}

absl::StatusOr<Matrix> CheckMatrix(absl::string_view field, DType dtype,
                                   absl::Span<const int64_t> shape) {
  if (shape.size() != 2) {
    return Invalid(field, ": shape ", ShapeText(shape), " has rank ", shape.size(),
                   "; expected rank 2, [rows, columns]");
  }
  if (const absl::Status size = TensorBytes(dtype, shape).status(); !size.ok()) {
    return Invalid(field, ": ", size.message());
  }
  if (std::max(shape[0], shape[1]) > kMaxDimension) {
    return Invalid(field, ": shape ", ShapeText(shape), " is past the limit of ", kMaxDimension,
                   " rows or columns");
  }
  return Matrix{dtype, shape[0], shape[1]};
}

absl::StatusOr<Rounding> Operand::CopyElements(int64_t first, int64_t count, DType as,
                                               std::byte* out) const {
  Rounding whole;
  if (as == dtype) {
    data.CopyTo(first * ElementBytes(dtype), count * ElementBytes(dtype), out);
    return whole;
  }
  WARPLINE_RETURN_IF_ERROR(
      Round(*this, first, count, count, as, reinterpret_cast<uint16_t*>(out), [&](Rounding run) {
        whole = run;
        return absl::OkStatus();
      }));
  return whole;
}

absl::Status Operand::CopyRows(int64_t first, int64_t count, DType as, std::byte* out) const {
  if (as == dtype) return CopyElements(first * columns, count * columns, as, out).status();
  uint64_t next_row = first_row + first;
  return Round(*this, first * columns, count * columns, columns, as,
               reinterpret_cast<uint16_t*>(out), [&](Rounding run) {
                 const uint64_t row = next_row++;
                 if (run.kept_values || !run.had_values) return absl::OkStatus();
                 return RoundedAway(absl::StrCat(field, ": every value of row ", row), as);
               });
}

absl::StatusOr<Operand> CheckOperand(absl::string_view field, const v1::Tensor& tensor,
                                     const Payloads& payloads, absl::Span<const DType> allowed) {
  WARPLINE_ASSIGN_OR_RETURN(const DType dtype, CheckDType(field, tensor.dtype(), allowed));
  WARPLINE_ASSIGN_OR_RETURN(const Matrix matrix, CheckMatrix(field, dtype, tensor.shape()));
  WARPLINE_ASSIGN_OR_RETURN(Payload data, payloads.Input(field, tensor));
  WARPLINE_RETURN_IF_ERROR(CheckSize(field, matrix, data.size()));
  return Operand{matrix, field, std::move(data)};
}

absl::Status CheckSize(absl::string_view field, const Matrix& matrix, int64_t bytes) {
  if (bytes == matrix.bytes()) return absl::OkStatus();
  return Invalid(field, ": shape ", Dimensions(matrix), " of ", DTypeName(matrix.dtype), " needs ",
                 matrix.bytes(), " bytes, got ", bytes);
}

absl::StatusOr<DType> CheckProduct(const Operand& a, absl::string_view b_field, const Matrix& b) {
  if (a.columns != b.columns) {
    return Invalid(a.field, " is ", Dimensions(a), " but ", b_field, " is ", Dimensions(b), "; ",
                   b_field, " must be [N, ", a.columns, "], since the product is ", a.field,
                   " * transpose(", b_field, ")",
                   a.columns == b.rows ? absl::StrCat(". Transpose ", b_field) : "");
  }
  if (a.dtype == DType::kF32) return b.dtype == DType::kF32 ? DType::kF16 : b.dtype;
  if (b.dtype == DType::kF32 || b.dtype == a.dtype) return a.dtype;
  return Invalid(a.field, " is ", DTypeName(a.dtype), " but ", b_field, " is ", DTypeName(b.dtype),
                 "; send ", a.field, " as ", DTypeName(b.dtype), " or f32");
}

}  // namespace warpline::server
