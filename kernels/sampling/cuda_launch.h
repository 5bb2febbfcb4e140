// The sampler's kernels, for the code that plans their launches.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_LAUNCH_H_
#define WARPLINE_KERNELS_SAMPLING_CUDA_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/sampling/args.h"
#include "kernels/shared.h"

namespace warpline::kernels::sampling {

// A row is dealt to the blocks of its cluster in tiles of this many tokens.
inline constexpr int32_t kTile = 1024;
inline constexpr int32_t kMaxBlocksPerRow = 16;
inline constexpr int32_t kMaxTilesPerBlock = 160;
inline constexpr int32_t kMaxCandidates = 8192;

// The first k tokens are estimated from the maxima of groups of tokens. Above this k nearly every
// group would hold one of them, so a group shrinks to a segment of 32.
inline constexpr int32_t kLargestKForWholeGroups = 1024;

// Whether nearly every segment would hold one too, so that a group should be four tokens.
WARPLINE_SHARED bool WantsQuadGroups(int32_t k, int32_t vocabulary) {
  return k > kLargestKForWholeGroups && 14 * k > vocabulary;
}

// Blocks to a multiprocessor: of the simplest kernel, and of the others. With more, they spill
// registers and are slower.
inline constexpr int32_t kResidentIfPlain = 3;
inline constexpr int32_t kResident = 2;

// What some row of a launch needs, which decides its kernels.
struct Needs {
  bool editor = false;         // A head, a mask or edits.
  bool edits = false;          // The last of those.
  bool reports = false;        // More than a token, from the first kernel.
  bool more_than_raw = false;  // From it, more than raw log-probabilities of logits.
  bool second_launch = false;
};

Needs NeedsOf(const SampleArgs& args);

// How a launch is laid out. It changes the time taken, never a result.
struct Plan {
  // A power of two that leaves each block from 1 to kMaxTilesPerBlock tiles.
  int32_t blocks_per_row = 1;
  // Room for top-k candidates, from 512 to kMaxCandidates, and at least 4 more than the longest
  // list. A row that has more candidates takes further passes.
  int32_t candidates = kMaxCandidates;
  // Whether rows that only draw, from plain values, leave the candidates of a large k in the blocks
  // that found them.
  bool spread = false;
};

// Loads the kernels on the current device and raises their limits.
// Returns the most blocks that a cluster can have there: only 8 is promised on every device.
absl::StatusOr<int> PrepareKernels();

// Serves every row, with the simplest kernel that can. There is at least one row.
absl::Status LaunchRows(const SampleArgs& args, const Plan& plan, cudaStream_t stream);

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_LAUNCH_H_
