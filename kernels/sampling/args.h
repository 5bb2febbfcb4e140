// What a sampling launch reads and writes, on either back end. docs/sampling.md defines the draw.
#ifndef WARPLINE_KERNELS_SAMPLING_ARGS_H_
#define WARPLINE_KERNELS_SAMPLING_ARGS_H_

#include <cstdint>

#include "warpline/dtype.h"

namespace warpline::kernels {

inline constexpr int32_t kMaxVocabulary = 1 << 20;
inline constexpr int32_t kMaxTopLogprobs = 32;

enum class InputKind : int32_t { kProbs, kLogits };

// What bias and penalties do to one token of one row.
struct TokenEdit {
  int32_t token = 0;
  float bias = 0;        // Finite or -inf.
  int32_t count = 0;     // Occurrences in the output so far: frequency and presence penalties.
  int32_t repeated = 0;  // 1 when in the prompt or the output: repetition penalty.
};

// One row's options, already validated. Those from `temperature` on keep their defaults for
// probabilities.
struct RowParams {
  uint64_t seed = 0;
  uint64_t step = 0;
  uint64_t row_key = 0;
  int32_t top_k = 0;  // 0 is no filter; otherwise below the vocabulary.
  float top_p = 1;    // 1 or more is no filter.
  float min_p = 0;
  int32_t top_logprobs = -1;  // -1: no log-probabilities. n: the token's, and the top n.
  float temperature = 1;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int32_t first_edit = 0;  // Into SampleArgs::edits. A row's edits have rising, distinct tokens.
  int32_t edit_count = 0;
  int32_t first_mask_word = -1;  // Into SampleArgs::masks, or -1 when every token is allowed.
};

enum class RowStatus : int32_t { kOk, kNan, kInfinite, kNegative, kNoMass };

struct RowResult {
  int32_t token;  // -1 unless `status` is kOk.
  RowStatus status;
  float logprob;  // Written only when the row asks for it.
};

// Token -1 fills the places that a row has no token of non-zero probability for.
struct TokenLogprob {
  int32_t token;
  float logprob;
};

// Pointers are to the memory of the device that runs the launch, except `host_params`.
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
  const RowParams* host_params = nullptr;  // The same values, for choosing kernels.
  const TokenEdit* edits = nullptr;
  const uint32_t* masks = nullptr;  // 32 tokens a word, low bit first; a set bit allows.
  RowResult* results = nullptr;
  TokenLogprob* top = nullptr;  // [rows, top_stride]; a good row gets its first `top_logprobs`.
  int32_t top_stride = 0;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SAMPLING_ARGS_H_
