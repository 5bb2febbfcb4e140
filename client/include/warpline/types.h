// What Warpline's calls take and return. proto/warpline/v1/warpline.proto defines each option.
#ifndef WARPLINE_TYPES_H_
#define WARPLINE_TYPES_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "warpline/dtype.h"

namespace warpline {

// A row-major matrix in the caller's memory, which must stay unchanged until the call completes.
struct MatrixView {
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  const void* data = nullptr;
};

// Room for a result in the caller's memory. Its content is unspecified after a failed call.
struct MutableMatrixView {
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  void* data = nullptr;
};

// A matrix in memory that a server on this machine can read and write in place. Copies refer to the
// same memory, which lasts as long as any of them. See Client::MakeShared.
class SharedMatrix {
 public:
  SharedMatrix() = default;
  SharedMatrix(const MutableMatrixView& matrix, std::shared_ptr<void> owner)
      : matrix_(matrix), owner_(std::move(owner)) {}

  void* data() const { return matrix_.data; }
  MatrixView view() const { return {matrix_.dtype, matrix_.rows, matrix_.columns, matrix_.data}; }
  const MutableMatrixView& mutable_view() const { return matrix_; }

 private:
  MutableMatrixView matrix_;
  std::shared_ptr<void> owner_;
};

// A matrix that is read a few MiB at a time, so that it need not fit in memory.
struct MatrixReader {
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  // May be called from several threads at once, and again for the same rows.
  std::function<absl::Status(int64_t first_row, int64_t rows, void* out)> read;
};

// What goes with a matrix to make it a model's head, and what to call it. A token's logit is
// soft_cap * tanh(scale * (sum + bias) / soft_cap), with each step left out when it is unset.
struct PutOptions {
  // With a name, the weights go to every replica, and the name moves to them on each.
  std::string name;
  std::vector<float> bias;  // Empty, or one for each row of the matrix.
  std::optional<float> scale;
  std::optional<float> soft_cap;
  DType f32_as = DType::kF16;  // What an f32 matrix is rounded to: kF16 or kBF16.
};

struct TensorInfo {
  std::string id;
  std::vector<std::string> names;  // From --preload and from Put.
  DType dtype = DType::kF16;
  int64_t rows = 0;
  int64_t columns = 0;
  bool has_bias = false;
  std::optional<float> scale;
  std::optional<float> soft_cap;
  bool preloaded = false;
  // Only Client::List sets these two. It gives the oldest copy and the latest use on any replica.
  double age_seconds = 0;
  std::optional<double> idle_seconds;  // Unset if no call has used them.
  // Only a Put with a name sets this: how many of the replicas that the target lists did not
  // answer. One that was paused or cut off comes back with the name on its old version.
  int missed_replicas = 0;
};

class WeightsSource;

// Names an [N, K] operand on the server. Cheap to copy, and safe to share between threads.
class Weights {
 public:
  Weights() = default;
  // Weights that the server already has. Calls go to the replicas that have them.
  explicit Weights(std::string id_or_name) : info_{.id = std::move(id_or_name)} {}

  // Empty for a temporary.
  const std::string& id() const { return info_.id; }
  // Complete for the result of Client::Put or Client::Hold.
  const TensorInfo& info() const { return info_; }

 private:
  friend class WeightsSource;

  TensorInfo info_;
  std::shared_ptr<WeightsSource> source_;
};

// Where a call's time went. A large call is cut into pieces that overlap, and these are their sums.
struct Timing {
  double queue_us = 0;
  double copy_us = 0;
  double kernel_us = 0;
  double total_us = 0;      // In the server.
  double wire_us = 0;       // The round trips, less total_us.
  int64_t launch_rows = 0;  // Of the largest launch, other callers' rows included.
  int64_t pieces = 0;
};

struct LogitBias {
  std::vector<int32_t> tokens;
  std::vector<float> values;
};

// The tokens that a row may draw.
struct AllowedIds {
  std::vector<int32_t> tokens;
  bool all = false;  // For a row with no restriction. `tokens` must then be empty.
};

// Which distribution log-probabilities and entropy describe.
enum class LogprobsMode {
  kRaw,        // The input's own, before any option applies.
  kProcessed,  // The one that is drawn from, after every option.
};

// Each vector holds no value (off), one value for all rows, or one value for each row. In lists of
// token ids, negative ones are padding.
struct SampleArgs {
  // Exactly one of these three.
  std::optional<MatrixView> probs;
  std::optional<MatrixView> logits;
  std::optional<MatrixView> hidden;
  Weights weights;  // With `hidden`.

  std::vector<int64_t> top_k;
  std::vector<float> top_p;
  std::vector<float> min_p;
  std::vector<float> temperature;

  std::optional<uint64_t> seed;     // With neither this nor `row_seeds`, a fresh one is picked.
  std::vector<uint64_t> row_seeds;  // None, or one for each row.
  std::vector<uint64_t> step;       // Required with a seed.
  uint64_t first_row = 0;           // When the input is itself a range of a larger tensor.
  bool skip_bad_rows = false;

  // At most one of these three gives the tokens that may be drawn.
  std::optional<MatrixView> allowed_tokens;  // kBool [1 or rows, V].
  std::vector<AllowedIds> allowed_ids;
  // Low bit first: kI32 [1 or rows, ceil(V / 32)] or kI64 [1 or rows, ceil(V / 64)].
  std::optional<MatrixView> allowed_bitmask;

  std::vector<LogitBias> logit_bias;
  std::vector<std::vector<int32_t>> prompt_tokens;
  std::vector<std::vector<int32_t>> output_tokens;
  std::vector<float> repetition_penalty;
  std::vector<float> frequency_penalty;
  std::vector<float> presence_penalty;

  // Asks for each token's log-probability, each row's entropy, and this many (0 to 32) of the
  // likeliest tokens.
  std::optional<int32_t> logprobs;
  // Raw if unset. Setting it asks for log-probabilities, as `logprobs = 0` does.
  std::optional<LogprobsMode> logprobs_mode;
  // Asks for the size of each row's kept set, and up to this many (0 to 1,024) of its tokens.
  std::optional<int32_t> kept;
};

// Every field but `tokens` is as in SampleArgs. In raw mode, the options that shape the
// distribution affect only the kept set.
struct ScoreArgs {
  std::optional<MatrixView> probs;
  std::optional<MatrixView> logits;
  std::optional<MatrixView> hidden;
  Weights weights;

  // Exactly one for each row. A negative one is padding, and has the log-probability 0.
  std::vector<int64_t> tokens;

  std::vector<int64_t> top_k;
  std::vector<float> top_p;
  std::vector<float> min_p;
  std::vector<float> temperature;

  uint64_t first_row = 0;
  bool skip_bad_rows = false;

  std::optional<MatrixView> allowed_tokens;
  std::vector<AllowedIds> allowed_ids;
  std::optional<MatrixView> allowed_bitmask;

  std::vector<LogitBias> logit_bias;
  std::vector<std::vector<int32_t>> prompt_tokens;
  std::vector<std::vector<int32_t>> output_tokens;
  std::vector<float> repetition_penalty;
  std::vector<float> frequency_penalty;
  std::vector<float> presence_penalty;

  std::optional<int32_t> logprobs;
  std::optional<LogprobsMode> logprobs_mode;
  std::optional<int32_t> kept;
};

// Asks for the n largest logits of each row of hidden * transpose(weights). The fields after `n`
// are as in SampleArgs.
struct TopArgs {
  MatrixView hidden;
  Weights weights;
  int32_t n = 10;  // 1 to 1,024.

  uint64_t first_row = 0;
  bool skip_bad_rows = false;

  std::optional<MatrixView> allowed_tokens;
  std::vector<AllowedIds> allowed_ids;
  std::optional<MatrixView> allowed_bitmask;
};

struct BadRow {
  uint64_t row = 0;
  std::string reason;
};

struct TopLogprobs {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
};

// The tokens that a row could have drawn, after every option.
struct KeptSet {
  int32_t count = 0;            // How many there are, however few are listed.
  std::vector<int32_t> tokens;  // The likeliest of them, best first.
  std::vector<float> logprobs;  // Processed, in either mode.
};

// A vector has an entry for each row, or none if it was not asked for.
struct SampleResult {
  std::vector<int64_t> tokens;
  std::optional<uint64_t> seed;  // Unless the call had `row_seeds`.
  std::vector<BadRow> bad_rows;
  std::vector<float> logprobs;
  std::vector<TopLogprobs> top_logprobs;
  Timing timing;
  std::string weights;         // With `hidden`: the id that answered. Empty for a temporary.
  std::vector<float> entropy;  // In nats. It comes with `logprobs`.
  std::vector<KeptSet> kept;
};

// As SampleResult. A row that was skipped has NaN in the first two.
struct ScoreResult {
  std::vector<float> logprobs;
  std::vector<float> entropy;
  std::vector<BadRow> bad_rows;
  std::vector<TopLogprobs> top_logprobs;
  std::vector<KeptSet> kept;
  Timing timing;
  std::string weights;
};

struct TopResult {
  // Both are [rows, n], row-major, best first. A row with fewer than n results, as one that was
  // skipped, ends in ids of -1 with scores of -inf.
  std::vector<int32_t> ids;
  std::vector<float> scores;
  std::vector<BadRow> bad_rows;
  Timing timing;
  std::string weights;  // The id that answered. Empty for a temporary.
};

// C = A * transpose(B).
struct GemmArgs {
  MatrixView a;  // [M, K].
  // Exactly one of these two, [N, K]. `b` is sent once to each replica, and gone after the call.
  std::optional<MatrixView> b;
  Weights weights;
  MutableMatrixView c;     // [M, N], in the operands' type or f32.
  uint64_t first_row = 0;  // When `a` is itself a range of a larger tensor.
  // Makes it an error, and not infinity, when a sum is too large for a 16-bit `c`.
  bool refuse_overflow = false;
};

struct GemmResult {
  Timing timing;
  std::string weights;  // The id that answered. Empty for `b` or a temporary.
};

struct DeviceInfo {
  std::string name;
  std::string compute_capability;
  int64_t memory_bytes = 0;
  int lanes = 0;
};

struct ServerLimits {
  int64_t max_message_bytes = 0;
  int64_t max_rows = 0;
  int64_t max_columns = 0;
  int64_t max_request_bytes = 0;
  int64_t max_weights_bytes = 0;
  int64_t stream_window_bytes = 0;
  int64_t max_shared_bytes = 0;
};

struct ServerInfo {
  std::string version;
  std::string backend;
  std::vector<DeviceInfo> devices;
  ServerLimits limits;
  int64_t weights_bytes = 0;
  std::string replica;
};

}  // namespace warpline

#endif  // WARPLINE_TYPES_H_
