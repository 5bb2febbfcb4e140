// Checks of a server's answers, in float64, that share no code with its kernels. Each returns what
// it found, or DATA_LOSS naming the first wrong value.
#ifndef WARPLINE_CLIENT_CLI_REFERENCE_H_
#define WARPLINE_CLIENT_CLI_REFERENCE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "warpline/types.h"

namespace warpline::cli {

// `draws` holds a token for each row of the f32 `probs`, from each of several steps. Every token
// must be among its row's top k, and together they must favour neither end of the distribution.
absl::StatusOr<std::string> CheckDraws(const MatrixView& probs, const std::vector<int64_t>& top_k,
                                       const std::vector<std::vector<int64_t>>& draws);

// hidden * transpose(weights), both f16: a vector of logits for each row.
using Logits = std::vector<std::vector<double>>;
Logits ComputeLogits(const MatrixView& hidden, const MatrixView& weights);

// Compares each token's raw log-probability, and each row's entropy.
absl::StatusOr<std::string> CheckScores(const Logits& logits, const std::vector<int64_t>& tokens,
                                        const ScoreResult& result);

// Each list must have n different ids in order of score, each score must be its id's logit, and no
// id that is left out may have a larger one.
absl::StatusOr<std::string> CheckTop(const Logits& logits, int32_t n, const TopResult& result);

// All three are f16. A full product would take minutes, so the first and last rows and 16 elements
// of each row between are compared one by one, and each row as a whole through a random signed sum.
absl::StatusOr<std::string> CheckGemm(const MatrixView& a, const MatrixView& b,
                                      const MatrixView& c);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_REFERENCE_H_
