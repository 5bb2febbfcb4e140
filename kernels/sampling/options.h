// A caller's sampling options: their checks, and their translation into what the kernels take.
// proto/warpline/v1/warpline.proto and docs/sampling.md define each one.
#ifndef WARPLINE_KERNELS_SAMPLING_OPTIONS_H_
#define WARPLINE_KERNELS_SAMPLING_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/sampling/args.h"

namespace warpline::kernels {

// Views of the caller's memory. Each span or vector holds no value (off), one value for all rows,
// or one value for each row.
struct SamplingOptions {
  using Tokens = absl::Span<const int32_t>;  // Negative ids are padding.

  struct Bias {
    absl::Span<const int32_t> tokens;
    absl::Span<const float> values;
  };
  struct Allowed {
    Tokens tokens;
    bool all = false;
  };
  // The caller keeps the words, and gives them to the kernels itself.
  struct BitmaskShape {
    int64_t rows = 0;
    int64_t words = 0;
  };

  RowTask task = RowTask::kDraw;
  // For kScore, exactly one for each row. For padding, the kernel scores token 0.
  absl::Span<const int64_t> tokens;
  // For kTop, the length of each list.
  int32_t n = 0;

  absl::Span<const int64_t> top_k;
  absl::Span<const float> top_p;
  absl::Span<const float> min_p;
  absl::Span<const float> temperature;

  std::optional<uint64_t> seed;
  absl::Span<const uint64_t> row_seeds;
  absl::Span<const uint64_t> step;
  uint64_t first_row = 0;

  std::optional<BitmaskShape> allowed_bitmask;
  std::vector<Allowed> allowed_ids;
  std::vector<Bias> logit_bias;
  std::vector<Tokens> prompt_tokens;
  std::vector<Tokens> output_tokens;
  absl::Span<const float> repetition_penalty;
  absl::Span<const float> frequency_penalty;
  absl::Span<const float> presence_penalty;

  std::optional<int32_t> logprobs;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
  std::optional<int32_t> kept;

  // The places that each row fills in SampleArgs::lists.
  int32_t list_places() const { return task == RowTask::kTop ? n : kept.value_or(0); }
};

// The rows that options apply to.
struct RowsShape {
  InputKind kind = InputKind::kLogits;
  int64_t rows = 0;
  int64_t vocabulary = 0;

  int64_t mask_words() const { return (vocabulary + 31) / 32; }
};

// Checks every option, and returns the bytes that a RowOptions will allocate for them. An error is
// INVALID_ARGUMENT, and names the option, its value and what was expected.
absl::StatusOr<int64_t> CheckOptions(const SamplingOptions& options, const RowsShape& shape);

// Checked options, row by row. It owns its data and never changes, so threads can share it.
class RowOptions {
 public:
  // `options` has passed CheckOptions. Without a seed of either kind, the seed is 0.
  RowOptions(const SamplingOptions& options, const RowsShape& shape);

  // Without the offsets of edits, mask and list, which depend on the launch.
  const RowParams& params(int64_t row) const { return params_[row]; }

  // No row has more.
  int64_t max_edits() const { return max_edits_; }
  // Writes the row's edits, and returns how many.
  int32_t WriteEdits(int64_t row, TokenEdit* out) const;

  // Writes the bitmask of the row's `allowed_ids`, or returns false if they allow every token.
  bool WriteAllowed(int64_t row, uint32_t* out) const;

 private:
  using Edits = std::vector<TokenEdit>;  // By rising token.

  int64_t mask_words_;
  std::vector<RowParams> params_;
  // For each of bias, prompt and output that is set: one list for all rows, or one for each.
  std::vector<std::vector<Edits>> sources_;
  int64_t max_edits_ = 0;
  std::vector<std::optional<std::vector<int32_t>>> allowed_;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SAMPLING_OPTIONS_H_
