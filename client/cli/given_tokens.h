#ifndef WARPLINE_CLIENT_CLI_GIVEN_TOKENS_H_
#define WARPLINE_CLIENT_CLI_GIVEN_TOKENS_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/slabs.h"
#include "tensor/file/tensor_file.h"

namespace warpline::cli {

// The --tokens of `score`: one id for each row. Thread-safe.
class GivenTokens {
 public:
  // `spec` is a tensor, a text file, a pipe, "-" for standard input, or the ids themselves. Text is
  // read at once, into four bytes a row, because a pipe cannot be read again.
  static absl::StatusOr<GivenTokens> Open(const std::string& spec, const TensorFile& input);

  absl::StatusOr<std::vector<int64_t>> Read(Slab slab) const;

 private:
  std::shared_ptr<const TensorFile> file_;  // Null for text.
  std::vector<int32_t> from_text_;
};

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_GIVEN_TOKENS_H_
