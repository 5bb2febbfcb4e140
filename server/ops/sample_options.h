#ifndef WARPLINE_SERVER_OPS_SAMPLE_OPTIONS_H_
#define WARPLINE_SERVER_OPS_SAMPLE_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/sampling/args.h"
#include "server/ops/operand.h"
#include "server/ops/operation.h"

namespace warpline::server {

// The options of a SampleRequest in the form that the kernels take. Immutable, so lanes share it.
class SampleOptions {
 public:
  // Checks every option, and returns the bytes that the constructor will allocate.
  static absl::StatusOr<int64_t> Check(const v1::SampleRequest& request,
                                       const Attachments& attachments, int64_t rows,
                                       int64_t vocabulary);

  // `request` has passed Check.
  SampleOptions(const v1::SampleRequest& request, const Attachments& attachments, int64_t rows,
                int64_t vocabulary);

  // Unset when each row has a seed of its own.
  std::optional<uint64_t> seed() const { return seed_; }

  // Without the offsets of edits and mask, which depend on the launch.
  const kernels::RowParams& params(int64_t row) const { return params_[row]; }

  // No row has more.
  int64_t max_edits() const { return max_edits_; }
  // Writes the row's edits, and returns how many.
  int32_t WriteEdits(int64_t row, kernels::TokenEdit* out) const;

  // 0 without a mask.
  int64_t mask_words() const { return masks_.columns; }
  void WriteMask(int64_t row, uint32_t* out) const;

 private:
  using Edits = std::vector<kernels::TokenEdit>;  // By rising token.

  std::optional<uint64_t> seed_;
  std::vector<kernels::RowParams> params_;
  // For each of bias, prompt and output that is set: one list for all rows, or one for each.
  std::vector<std::vector<Edits>> sources_;
  int64_t max_edits_ = 0;
  Operand masks_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_SAMPLE_OPTIONS_H_
