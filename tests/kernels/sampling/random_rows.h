// Seeded rows and options that are hard on a sampler.
#ifndef WARPLINE_TESTS_KERNELS_SAMPLING_RANDOM_ROWS_H_
#define WARPLINE_TESTS_KERNELS_SAMPLING_RANDOM_ROWS_H_

#include <random>
#include <vector>

#include "tests/kernels/sampling/batch.h"

namespace warpline::kernels {

using Random = std::mt19937_64;

enum class Pattern {
  kPeaked,
  kFlat,
  kUniform,
  kFewLevels,
  kTiesUnderOnePeak,
  kRising,
  kLowIdsFirst,  // As a language model's.
  kComb,         // Spaced so that a sample of the row overrates it.
  kSparse,
  kDenormal,
  kHuge,
  kSignedZeros,
};
inline constexpr int kPatterns = static_cast<int>(Pattern::kSignedZeros) + 1;

std::vector<float> MakeRow(Pattern pattern, InputKind kind, int32_t vocabulary, Random& random);

// Adds a row of any pattern with any options. Now and then it is a bad one.
void AddRandomRow(Batch& batch, int32_t vocabulary, Random& random);

// Gives the last row any task, and has it ask for any reports.
void GiveRandomTask(Batch& batch, Random& random);

// Gives a batch of f32 logits some of a bias, a scale and a cap.
void GiveRandomHead(Batch& batch, Random& random);

// `batch` with random rows and options. Two rows in three have a random task.
Batch RandomBatch(Batch batch, int32_t vocabulary, int rows);

// `batch` with a bias, a scale and a cap.
Batch WithHead(Batch batch);

}  // namespace warpline::kernels

#endif  // WARPLINE_TESTS_KERNELS_SAMPLING_RANDOM_ROWS_H_
