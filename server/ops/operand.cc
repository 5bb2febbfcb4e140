#include "server/ops/operand.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "kernels/gemm/round.h"
#include "tensor/file/convert.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"
#include "warpline/v1/warpline.pb.h"

namespace warpline::server {
namespace {

// Slices end in the middle of elements, so f32 values pass through a block that stays in the cache.
constexpr int64_t kBlock = 4096;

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

absl::Status Operand::CopyElements(int64_t first, int64_t count, DType as, std::byte* out) const {
  const int64_t width = ElementBytes(dtype);
  if (as == dtype) {
    CopyBytes(data.Subcord(first * width, count * width), out);
    return absl::OkStatus();
  }
  float block[kBlock];
  for (int64_t done = 0; done < count; done += kBlock) {
    const int64_t size = std::min(kBlock, count - done);
    CopyBytes(data.Subcord((first + done) * width, size * width), block);
    const std::optional<int64_t> unfit = kernels::RoundToHalf(
        absl::MakeConstSpan(block, size), as, reinterpret_cast<uint16_t*>(out) + done);
    if (!unfit) continue;
    const int64_t element = first_element + first + done + *unfit;
    // The value itself stays out, since errors are logged and tensors never are.
    return Invalid(field, ": the value at row ", first_row + element / columns, ", column ",
                   element % columns, " does not fit ", DTypeName(as),
                   as == DType::kF16 ? ", whose largest is 65504; scale it down or use bf16" : "");
  }
  return absl::OkStatus();
}

absl::Status Operand::CopyRows(int64_t first, int64_t count, DType as, std::byte* out) const {
  WARPLINE_RETURN_IF_ERROR(CopyElements(first * columns, count * columns, as, out));
  for (int64_t i = 0; as != dtype && i < count; ++i) {
    if (AllZero(as, out + i * columns * ElementBytes(as), columns) &&
        HasNonZero((first + i) * columns, columns)) {
      return RoundedAway(absl::StrCat(field, ": every value of row ", first_row + first + i), as);
    }
  }
  return absl::OkStatus();
}

bool Operand::HasNonZero(int64_t first, int64_t count) const {
  float block[kBlock];
  for (int64_t done = 0; done < count; done += kBlock) {
    const int64_t size = std::min(kBlock, count - done);
    CopyBytes(data.Subcord((first + done) * sizeof(float), size * sizeof(float)), block);
    if (!AllZero(DType::kF32, block, size)) return true;
  }
  return false;
}

absl::StatusOr<Operand> CheckOperand(absl::string_view field, const v1::Tensor& tensor,
                                     const Attachments& attachments,
                                     absl::Span<const DType> allowed) {
  WARPLINE_ASSIGN_OR_RETURN(const DType dtype, CheckDType(field, tensor.dtype(), allowed));
  WARPLINE_ASSIGN_OR_RETURN(const Matrix matrix, CheckMatrix(field, dtype, tensor.shape()));
  absl::Cord data = attachments.Get(tensor.data());
  if (static_cast<int64_t>(data.size()) != matrix.bytes()) {
    return Invalid(field, ": shape ", Dimensions(matrix), " of ", DTypeName(dtype), " needs ",
                   matrix.bytes(), " bytes, got ", data.size());
  }
  return Operand{matrix, field, std::move(data)};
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
