// The sampler's kernels, for the code that plans their launches.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_LAUNCH_H_
#define WARPLINE_KERNELS_SAMPLING_CUDA_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/sampling/args.h"

namespace warpline::kernels::sampling {

// A row is dealt to the blocks of its cluster in tiles of this many tokens.
inline constexpr int32_t kTile = 1024;
inline constexpr int32_t kMaxBlocksPerRow = 16;
inline constexpr int32_t kMaxTilesPerBlock = 160;
inline constexpr int32_t kMaxCandidates = 8192;

// How a launch is laid out. It changes the time taken, never a result.
struct Plan {
  // A power of two that leaves each block from 1 to kMaxTilesPerBlock tiles.
  int32_t blocks_per_row = 1;
  // Room for top-k candidates, from 512 to kMaxCandidates, and at least 4 more than the longest
  // list. A row that has more candidates takes further passes.
  int32_t candidates = kMaxCandidates;
};

// Loads the kernels on the current device and raises their limits.
// Returns the most blocks that a cluster can have there: only 8 is promised on every device.
absl::StatusOr<int> PrepareKernels();

// Serves every row, with the simplest kernel that can. There is at least one row.
absl::Status LaunchRows(const SampleArgs& args, const Plan& plan, cudaStream_t stream);

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_LAUNCH_H_
