// What a sampling launch reads and writes, on either back end. Each row draws a token, scores a
// given one, or lists its best ones, whatever the other rows do. docs/sampling.md defines all
// three.
#ifndef WARPLINE_KERNELS_SAMPLING_ARGS_H_
#define WARPLINE_KERNELS_SAMPLING_ARGS_H_

#include <cstdint>

#include "kernels/head/transform.h"
#include "warpline/dtype.h"

namespace warpline::kernels {

inline constexpr int32_t kMaxVocabulary = 1 << 20;
inline constexpr int32_t kMaxTopLogprobs = 32;
inline constexpr int32_t kMaxListSize = 1024;

enum class InputKind : int32_t { kProbs, kLogits };

enum class RowTask : int32_t {
  kDraw,   // Draws a token.
  kScore,  // Reports on RowParams::token exactly what kDraw would, had it drawn that token.
  kTop,    // Lists the largest logits, after mask and edits. Ignores the other options.
};

enum class LogprobsMode : int32_t {
  kRaw,        // Of the input's own distribution, before any option.
  kProcessed,  // Of the distribution that is drawn from: -inf outside the kept set.
};

// What bias and penalties do to one token of one row.
struct TokenEdit {
  int32_t token = 0;
  float bias = 0;        // Finite or -inf.
  int32_t count = 0;     // Occurrences in the output so far: frequency and presence penalties.
  int32_t repeated = 0;  // 1 when in the prompt or the output: repetition penalty.
};

// One row's options, already validated. Those from `temperature` to `first_mask_word` keep their
// defaults for probabilities.
struct RowParams {
  uint64_t seed = 0;
  uint64_t step = 0;
  uint64_t row_key = 0;
  int32_t top_k = 0;  // 0 is no filter; otherwise below the vocabulary.
  float top_p = 1;    // 1 or more is no filter.
  float min_p = 0;
  // n: the token's log-probability, the entropy and the top n. -1: none of them, except that kScore
  // always gives the first two.
  int32_t top_logprobs = -1;
  float temperature = 1;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int32_t first_edit = 0;  // Into SampleArgs::edits. A row's edits have rising, distinct tokens.
  int32_t edit_count = 0;
  int32_t first_mask_word = -1;  // Into SampleArgs::masks, or -1 when every token is allowed.
  RowTask task = RowTask::kDraw;
  int32_t token = 0;  // For kScore. From 0 to below the vocabulary.
  LogprobsMode mode = LogprobsMode::kRaw;
  // The places that the row fills in SampleArgs::lists, up to kMaxListSize. kTop puts its logits
  // there. The other tasks put the kept set there, with processed log-probabilities in either
  // mode; for them 0 only counts that set, and -1 leaves it alone.
  int32_t list_size = -1;
  int32_t first_listed = 0;  // Into SampleArgs::lists.
};

enum class RowStatus : int32_t { kOk, kNan, kInfinite, kNegative, kNoMass };

// The fields after `status` are written only for a good row that asks for them.
struct RowResult {
  int32_t token;     // The drawn or given one. -1 for a bad row, and for kTop.
  RowStatus status;  // Never kNoMass for kTop, whose list is then all -1.
  float logprob;
  float entropy;
  int32_t kept_count;  // The size of the whole kept set, however much of it is listed.
};

// A place in a list. Lists are best first, with ties by lower id, and {-1, -inf} fills the places
// for which no token of non-zero probability is left. For kTop, `logprob` is the logit itself.
struct TokenLogprob {
  int32_t token;
  float logprob;
};

// Pointers are to the device's memory, except `host_params`, whose numeric options may be guesses.
struct SampleArgs {
  InputKind kind = InputKind::kProbs;
  DType dtype = DType::kF32;  // kF32, kF16 or kBF16.
  // 16-byte aligned; later rows need not be. Never written. A GPU may read past the last row, up
  // to the next multiple of 16 bytes.
  const void* input = nullptr;
  int64_t rows = 0;
  int32_t vocabulary = 0;  // 1 to kMaxVocabulary.
  int64_t row_stride = 0;  // In elements.
  const RowParams* params = nullptr;
  const RowParams* host_params = nullptr;  // A copy of `params`, for choosing kernels.
  const TokenEdit* edits = nullptr;
  const uint32_t* masks = nullptr;  // 32 tokens a word, low bit first; a set bit allows.
  RowResult* results = nullptr;
  TokenLogprob* top = nullptr;  // [rows, top_stride]; a good row gets its first `top_logprobs`.
  int32_t top_stride = 0;
  TokenLogprob* lists = nullptr;  // See RowParams::list_size. A bad row's places are not written.
  // If set, `input` holds a GEMM's sums, and the rows are the logits that this makes of them. It
  // needs kLogits, kF32 and a `row_stride` that is a multiple of 4.
  HeadTransform head;
  // For a GPU. If set, the launch does nothing when it finds 0 there.
  const uint32_t* only_if = nullptr;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SAMPLING_ARGS_H_
