#ifndef WARPLINE_TENSOR_FILE_TENSOR_FILE_H_
#define WARPLINE_TENSOR_FILE_TENSOR_FILE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/file/input_file.h"
#include "tensor/file/layout.h"
#include "warpline/dtype.h"

namespace warpline {

// How many dimensions a tensor may have.
enum class Rank {
  kUpToTwo,
  kAny,  // Such as [batch, seq, K], which is read as batch * seq rows.
};

// One tensor in a .npy or .safetensors file, read a range of rows at a time so that it need not
// fit in memory. Errors name the file and the cause. Thread-safe.
class TensorFile {
 public:
  // `spec` is FILE or FILE:TENSOR. The name may be left out when the file has one tensor. The
  // format is told from the content.
  static absl::StatusOr<std::unique_ptr<TensorFile>> Open(const std::string& spec,
                                                          Rank rank = Rank::kUpToTwo);

  const std::string& spec() const { return spec_; }
  // The part of spec() that names the file.
  const std::string& path() const { return path_; }

  // As stored in the file. Unsigned integers have the signed type of their size, and 16-bit
  // ones are kI32.
  DType dtype() const { return layout_.dtype; }
  bool is_unsigned() const { return layout_.is_unsigned; }
  bool is_short() const { return layout_.is_short; }  // Whether it holds 16-bit integers.
  bool is_float() const { return IsFloat(dtype()); }
  const std::vector<int64_t>& shape() const { return layout_.shape; }

  // The tensor as a matrix: a 1-D tensor is a single row, and a scalar is a row of one.
  int64_t rows() const { return rows_; }
  int64_t columns() const { return shape().empty() ? 1 : shape().back(); }

  // Writes rows to `out`, row-major and little-endian. `as` is dtype(), kI64 for an integer tensor,
  // or any float type for a float tensor. Floats are rounded once, to nearest, and a finite value
  // that does not fit is an error.
  absl::Status ReadRows(int64_t first, int64_t count, DType as, void* out) const;

  // As ReadRows, for a range of the elements in the order in which the file stores them.
  absl::Status ReadElements(int64_t first, int64_t count, DType as, void* out) const;

  // Fails if rounding to `as` would leave only zeros of a tensor that has other values. It reads
  // only as far as the first value that survives.
  absl::Status CheckSurvivesRounding(DType as) const;

  // The same for each row on its own. `rounded` is what ReadRows gave for these rows.
  absl::Status CheckRowsSurvivedRounding(int64_t first, int64_t count, DType as,
                                         const void* rounded) const;

 private:
  TensorFile(std::string spec, std::string path, InputFile file, Layout layout);

  absl::Status CheckRead(int64_t first, int64_t count, int64_t limit, DType as) const;
  absl::Status ReadStored(int64_t first, int64_t count, DType as, char* out) const;
  absl::Status ReadTransposed(int64_t first, int64_t count, DType as, char* out) const;
  bool transposed() const { return layout_.fortran_order && rows() > 1 && columns() > 1; }

  std::string spec_;
  std::string path_;
  InputFile file_;
  Layout layout_;
  int64_t rows_ = 1;
};

}  // namespace warpline

#endif  // WARPLINE_TENSOR_FILE_TENSOR_FILE_H_
