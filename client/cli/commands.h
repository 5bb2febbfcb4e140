// The commands, with their flags as the user typed them. docs/cli.md describes each.
#ifndef WARPLINE_CLIENT_CLI_COMMANDS_H_
#define WARPLINE_CLIENT_CLI_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "client/cli/remote.h"
#include "warpline/dtype.h"

namespace warpline::cli {

struct PutFlags {
  std::string path;
  std::string name;
  std::string bias;
  std::optional<float> scale;
  std::optional<float> soft_cap;
  std::optional<DType> dtype;
};

struct GemmFlags {
  std::string a;
  std::string b;
  std::string weights;
  std::string out;
  std::optional<DType> dtype;
  bool f32_result = false;
};

// A value or the name of a file, if the flag was given.
using ValueOrFile = std::optional<std::string>;

// For sample, score and top. Each command accepts only those that it uses.
struct RowFlags {
  // These four are empty if they were not given.
  std::string probs;
  std::string logits;
  std::string hidden;
  std::string weights;

  ValueOrFile top_k;
  ValueOrFile top_p;
  ValueOrFile min_p;
  ValueOrFile temperature;
  ValueOrFile seed;
  ValueOrFile step;
  ValueOrFile allowed_tokens;
  ValueOrFile allowed_ids;
  ValueOrFile allowed_bitmask;
  ValueOrFile logit_bias;
  ValueOrFile prompt_tokens;
  ValueOrFile output_tokens;
  ValueOrFile repetition_penalty;
  ValueOrFile frequency_penalty;
  ValueOrFile presence_penalty;
  uint64_t first_row = 0;
  bool skip_bad_rows = false;
  std::optional<int32_t> logprobs;
  std::optional<LogprobsMode> logprobs_mode;
  std::optional<int32_t> kept;

  std::string tokens;  // For score.
  int32_t n = 10;      // For top.
};

struct BenchFlags {
  std::string job = "probs";
  int64_t rows = 1;
  int64_t vocabulary = 128256;
  int64_t n = 4096;
  int64_t k = 4096;
  int64_t top_k = 50;
  std::string weights;
  int callers = 1;
  double rate = 0;    // Zero is a closed loop.
  int64_t count = 0;  // Zero is for `seconds`.
  double seconds = 5;
  int warmup = 3;
  bool shared = false;
  bool async = false;
  bool json = false;
};

absl::Status Info(const RemoteOptions& options);
absl::Status List(const RemoteOptions& options);
absl::Status Delete(const RemoteOptions& options, const std::string& id_or_name);
absl::Status Put(const RemoteOptions& options, const PutFlags& flags);
absl::Status Gemm(const RemoteOptions& options, const GemmFlags& flags);
absl::Status Sample(const RemoteOptions& options, const RowFlags& flags);
absl::Status Score(const RemoteOptions& options, const RowFlags& flags);
absl::Status Top(const RemoteOptions& options, const RowFlags& flags);
absl::Status Verify(const RemoteOptions& options);
absl::Status Bench(RemoteOptions options, const BenchFlags& flags);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_COMMANDS_H_
