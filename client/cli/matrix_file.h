// Files as the matrices of calls.
#ifndef WARPLINE_CLIENT_CLI_MATRIX_FILE_H_
#define WARPLINE_CLIENT_CLI_MATRIX_FILE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cli/remote.h"
#include "tensor/file/tensor_file.h"
#include "warpline/types.h"

namespace warpline::cli {

// Opens a tensor of floats.
absl::StatusOr<std::shared_ptr<const TensorFile>> OpenFloats(const std::string& spec, Rank rank);

TensorInfo Describe(const TensorFile& file);

// What rounding may not turn into zeros, since the product would then be wrong without a word.
enum class MustSurvive { kNothing, kEachRow, kTheMatrix };

// Reads `file` as `dtype`, and tells the user if that rounds. Rounding before the wire gives the
// bits that the server would, in half the bytes.
absl::StatusOr<MatrixReader> ReadAs(const Remote& remote,
                                    const std::shared_ptr<const TensorFile>& file, DType dtype,
                                    MustSurvive must_survive);

// The factors of left * transpose(right), with the names that messages call them by.
struct Product {
  const char* left_name;
  TensorInfo left;
  const char* right_name;
  TensorInfo right;
};

// Checks that the factors fit each other, and returns the 16-bit type that they multiply in.
absl::StatusOr<DType> CheckProduct(const Product& product);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_MATRIX_FILE_H_
