// A slow sampler written from docs/sampling.md, with a full sort. It shares no code with the
// kernels.
#ifndef WARPLINE_TESTS_KERNELS_SAMPLING_REFERENCE_H_
#define WARPLINE_TESTS_KERNELS_SAMPLING_REFERENCE_H_

#include <cstdint>
#include <vector>

#include "tests/kernels/sampling/batch.h"

namespace warpline::kernels {

class ReferenceRow {
 public:
  ReferenceRow(const Batch& batch, size_t index);

  RowStatus status() const { return status_; }

  // The rest is for a good row.
  int32_t Draw(const RowParams& chance) const;

  // The tokens of non-zero weight that pass min-p and top-k, by id.
  std::vector<int32_t> Kept() const;

  // Those of them that pass top-p too, best first.
  std::vector<int32_t> KeptSet() const;

  // The lowest first word that draws this kept token. One less draws the kept token before it.
  uint64_t LowestWordFor(int32_t token) const;

 private:
  RowStatus status_;
  float top_p_;
  std::vector<uint64_t> weights_;
  std::vector<int32_t> ranks_;
};

// A row after the head, the mask and the edits.
std::vector<float> Edited(const Batch& batch, size_t index);

// The ids in order of rank.
std::vector<int32_t> Ranked(std::span<const float> values);

// Each token's log-probability, in double precision by the C library.
std::vector<double> ExactLogprobs(InputKind kind, std::span<const float> values);

// Sets the step and row key so that the first random word is `word`, by running Philox backwards.
void ForceFirstWord(uint64_t word, RowParams& params);

}  // namespace warpline::kernels

#endif  // WARPLINE_TESTS_KERNELS_SAMPLING_REFERENCE_H_
