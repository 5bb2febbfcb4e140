#include "client/cli/matrix_file.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/console.h"
#include "client/weights/head_file.h"
#include "tensor/file/checkpoint.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::cli {

absl::StatusOr<std::shared_ptr<const TensorFile>> OpenFloats(const std::string& spec, Rank rank) {
  WARPLINE_ASSIGN_OR_RETURN(std::shared_ptr<const TensorFile> file, OpenTensor(spec, rank));
  WARPLINE_RETURN_IF_ERROR(client::CheckFloats(*file));
  return file;
}

TensorInfo Describe(const TensorFile& file) {
  return {.dtype = file.dtype(), .rows = file.rows(), .columns = file.columns()};
}

absl::StatusOr<MatrixReader> ReadAs(const Remote& remote,
                                    const std::shared_ptr<const TensorFile>& file, DType dtype,
                                    MustSurvive must_survive) {
  // The server would refuse too, but only after such a row had been read into memory.
  if (const int64_t limit = remote.server.limits.max_columns; file->columns() > limit) {
    return absl::InvalidArgumentError(absl::StrCat(file->spec(), ": has ", file->columns(),
                                                   " columns; the server's limit is ", limit));
  }
  if (file->dtype() != dtype) {
    Note(absl::StrCat("rounding ", file->spec(), " from ", DTypeName(file->dtype()), " to ",
                      DTypeName(dtype)));
  }
  if (must_survive == MustSurvive::kTheMatrix) {
    WARPLINE_RETURN_IF_ERROR(file->CheckSurvivesRounding(dtype));
  }
  MatrixReader reader = client::ReaderOf(file, dtype);
  if (must_survive == MustSurvive::kEachRow) {
    reader.read = [=, read = reader.read](int64_t first, int64_t count, void* out) {
      WARPLINE_RETURN_IF_ERROR(read(first, count, out));
      return file->CheckRowsSurvivedRounding(first, count, dtype, out);
    };
  }
  return reader;
}

absl::StatusOr<DType> CheckProduct(const Product& product) {
  const auto& [left_name, left, right_name, right] = product;
  if (left.columns != right.columns) {
    std::string message = absl::StrFormat(
        "%1$s is %2$s but %3$s is %4$s; %3$s must be [N, %5$d], since the product is "
        "%1$s * transpose(%3$s)",
        left_name, ShapeText({left.rows, left.columns}), right_name,
        ShapeText({right.rows, right.columns}), left.columns);
    if (left.columns == right.rows) {
      absl::StrAppend(&message, ". It looks like [K, N]: save its transpose");
    } else if (left.rows == right.columns) {
      absl::StrAppend(&message, ". The two look swapped, or ", left_name, " transposed");
    }
    return absl::InvalidArgumentError(message);
  }
  if (IsHalf(left.dtype) && IsHalf(right.dtype) && left.dtype != right.dtype) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%1$s is %2$s but %3$s is %4$s; give both one type, or save %1$s as f32 to have it rounded",
        left_name, DTypeName(left.dtype), right_name, DTypeName(right.dtype)));
  }
  if (IsHalf(left.dtype)) return left.dtype;
  return IsHalf(right.dtype) ? right.dtype : DType::kF16;
}

}  // namespace warpline::cli
