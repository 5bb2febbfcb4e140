#ifndef WARPLINE_CLIENT_CLI_MATRIX_H_
#define WARPLINE_CLIENT_CLI_MATRIX_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "tensor/status_macros.h"
#include "warpline/types.h"

namespace warpline::cli {

// Owns a row-major matrix, which starts uninitialised.
class Matrix {
 public:
  Matrix(DType dtype, int64_t rows, int64_t columns)
      : memory_(std::make_unique_for_overwrite<char[]>(rows * columns * ElementBytes(dtype))),
        view_{dtype, rows, columns, memory_.get()} {}
  explicit Matrix(const SharedMatrix& shared)
      : memory_(std::make_shared<SharedMatrix>(shared)), view_(shared.mutable_view()) {}

  static absl::StatusOr<Matrix> Read(const MatrixReader& reader, int64_t first, int64_t count) {
    Matrix matrix(reader.dtype, count, reader.columns);
    WARPLINE_RETURN_IF_ERROR(reader.read(first, count, matrix.view_.data));
    return matrix;
  }

  MatrixView view() const { return {view_.dtype, view_.rows, view_.columns, view_.data}; }
  const MutableMatrixView& mutable_view() { return view_; }
  int64_t bytes() const { return view_.rows * view_.columns * ElementBytes(view_.dtype); }

 private:
  std::shared_ptr<void> memory_;
  MutableMatrixView view_;
};

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_MATRIX_H_
