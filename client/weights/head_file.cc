#include "client/weights/head_file.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tensor/file/checkpoint.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::client {

absl::StatusOr<HeadFile> HeadFile::Open(const std::string& spec, PutOptions put) {
  WARPLINE_ASSIGN_OR_RETURN(HeadFiles files, OpenHead(spec));
  WARPLINE_RETURN_IF_ERROR(CheckFloats(*files.matrix));
  HeadFile head = {std::move(files.matrix), std::move(put)};
  for (const auto& [step, twice] :
       {std::pair("bias", files.bias != nullptr && !head.put.bias.empty()),
        std::pair("scale", files.scale && head.put.scale),
        std::pair("soft cap", files.soft_cap && head.put.soft_cap)}) {
    if (!twice) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(spec, ": has its own ", step, "; leave yours out, or name the matrix as ",
                     head.matrix->spec(), " and describe the whole head yourself"));
  }
  if (files.scale) head.put.scale = files.scale;
  if (files.soft_cap) head.put.soft_cap = files.soft_cap;
  if (files.bias != nullptr) {
    WARPLINE_ASSIGN_OR_RETURN(head.put.bias, ReadBias(*files.bias, head.matrix->rows()));
  }
  return head;
}

absl::Status CheckFloats(const TensorFile& file) {
  if (!file.is_float()) {
    return absl::InvalidArgumentError(
        absl::StrCat(file.spec(), ": holds ", IsInteger(file.dtype()) ? "integers" : "a mask", " (",
                     DTypeName(file.dtype()), "); expected f16, bf16, f32 or f64"));
  }
  if (file.shape().empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        file.spec(), ": holds a scalar, of shape []; expected [rows, columns] or one row"));
  }
  return absl::OkStatus();
}

absl::Status CheckRoundsTo(DType dtype) {
  if (IsHalf(dtype)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("f32_as: got ", DTypeName(dtype), "; expected f16 or bf16"));
}

absl::StatusOr<std::vector<float>> ReadBias(const TensorFile& file, int64_t rows) {
  WARPLINE_RETURN_IF_ERROR(CheckFloats(file));
  if (file.rows() * file.columns() != rows || std::min(file.rows(), file.columns()) > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat(file.spec(), ": has shape ", ShapeText(file.shape()), "; expected a bias of [",
                     rows, "], one for each row of the weights"));
  }
  std::vector<float> bias(rows);
  WARPLINE_RETURN_IF_ERROR(file.ReadElements(0, rows, DType::kF32, bias.data()));
  return bias;
}

MatrixReader ReaderOf(const std::shared_ptr<const TensorFile>& file, DType dtype) {
  return {dtype, file->rows(), file->columns(), [=](int64_t first, int64_t count, void* out) {
            return file->ReadRows(first, count, dtype, out);
          }};
}

}  // namespace warpline::client
