#ifndef WARPLINE_TENSOR_FILE_TENSOR_FILE_H_
#define WARPLINE_TENSOR_FILE_TENSOR_FILE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "warpline/dtype.h"

namespace warpline {

// One tensor in a .npy or .safetensors file, read a range of rows at a time so that it need not
// fit in memory. Errors name the file and the cause.
class TensorFile {
 public:
  // `spec` is FILE or FILE:TENSOR. The name may be left out when the file has one tensor.
  static absl::StatusOr<std::unique_ptr<TensorFile>> Open(const std::string& spec);

  virtual ~TensorFile() = default;

  // As stored in the file.
  virtual DType dtype() const = 0;
  virtual const std::vector<int64_t>& shape() const = 0;

  // The tensor as a matrix: a 1-D tensor is a single row.
  virtual int64_t rows() const = 0;
  virtual int64_t columns() const = 0;

  // Writes rows to `out`, row-major and little-endian. `as` is dtype(), or kF32 for a float tensor:
  // a finite value that does not fit it is an error.
  virtual absl::Status ReadRows(int64_t first, int64_t count, DType as, void* out) const = 0;
};

}  // namespace warpline

#endif  // WARPLINE_TENSOR_FILE_TENSOR_FILE_H_
