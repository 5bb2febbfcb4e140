#ifndef WARPLINE_CLIENT_CLI_ROW_OPTIONS_H_
#define WARPLINE_CLIENT_CLI_ROW_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/commands.h"
#include "client/cli/matrix.h"
#include "client/cli/slabs.h"
#include "warpline/types.h"

namespace warpline::cli {

// The arguments for one slab of rows. `args` points into `mask`. Sample's arguments include every
// option that Score and Top have, so they serve for all three.
struct SlabArgs {
  SampleArgs args;
  std::optional<Matrix> mask;
};

// The sampling flags: each is a value for all rows, or a file that is read a slab at a time.
// Whether a value is in range is for the server to say.
class RowOptions {
 public:
  static absl::StatusOr<RowOptions> Parse(const RowFlags& flags, int64_t rows, int64_t vocabulary);

  // The most memory that they take for each row.
  int64_t row_bytes() const { return row_bytes_; }

  // Thread-safe.
  absl::Status Fill(Slab slab, SlabArgs& out) const;

 private:
  using Filler = std::function<absl::Status(Slab, SlabArgs&)>;
  class Parser;

  std::vector<Filler> fillers_;
  int64_t row_bytes_ = 0;
};

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_ROW_OPTIONS_H_
