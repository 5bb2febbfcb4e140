// Weights that come from a file or a checkpoint, for Client::PutFile and the command line.
#ifndef WARPLINE_CLIENT_WEIGHTS_HEAD_FILE_H_
#define WARPLINE_CLIENT_WEIGHTS_HEAD_FILE_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/file/tensor_file.h"
#include "warpline/types.h"

namespace warpline::client {

struct HeadFile {
  // `spec` is as for OpenHead. A checkpoint's own bias, scale and soft cap are added to `put`.
  static absl::StatusOr<HeadFile> Open(const std::string& spec, PutOptions put);

  std::shared_ptr<const TensorFile> matrix;
  PutOptions put;
};

// Fails unless `file` is a matrix, or one row, of floats.
absl::Status CheckFloats(const TensorFile& file);

// Fails unless weights can be stored as `dtype`.
absl::Status CheckRoundsTo(DType dtype);

// The values of a file that has one for each of a matrix's `rows` rows.
absl::StatusOr<std::vector<float>> ReadBias(const TensorFile& file, int64_t rows);

// Reads `file` as `dtype`, and keeps it open.
MatrixReader ReaderOf(const std::shared_ptr<const TensorFile>& file, DType dtype);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_WEIGHTS_HEAD_FILE_H_
