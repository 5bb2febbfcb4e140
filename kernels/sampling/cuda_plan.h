// Chooses how a launch is laid out on a GPU. Nothing here calls CUDA.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_PLAN_H_
#define WARPLINE_KERNELS_SAMPLING_CUDA_PLAN_H_

#include <cstdint>
#include <span>

#include "kernels/sampling/args.h"
#include "kernels/sampling/cuda_layout.h"

namespace warpline::kernels::sampling {

// What a GPU, and the code that was built for it, allow.
struct Limits {
  bool has_clusters() const { return cluster_blocks > 1; }

  int multiprocessors = 0;
  int shared_bytes = 0;  // Of a block, beside its fixed shared memory. At least kLeastSharedBytes.
  int cluster_blocks = 1;  // 1 without clusters, and otherwise at least kLeastClusterBlocks.
};

// With these, every launch has a plan that fits.
inline constexpr int kLeastSharedBytes = 93 << 10;
inline constexpr int kLeastClusterBlocks = 8;

// It changes the time taken, never a result.
struct Plan {
  // A power of two, up to kMaxScouts, that leaves each block at least one tile. The blocks are a
  // cluster, or without clusters the scouts of a relay.
  int32_t blocks_per_row = 1;
  // Room for top-k candidates: a multiple of 4 from 512 to kMaxCandidates, and at least 4 more than
  // the longest list. A row that has more candidates takes further passes.
  int32_t candidates = kMaxCandidates;
  // Whether rows that only draw, from plain values, leave the candidates of a large k in the blocks
  // that found them.
  bool spread = false;
  // These two save shared memory. Without clusters, the arrays that grow with the row can be in the
  // workspace. With them, all raw log-probabilities can wait for a second launch.
  bool arrays_in_workspace = false;
  bool defers_raw = false;
};

// What some row of a launch needs, which decides its kernel.
struct Needs {
  bool editor = false;         // A head, a mask or edits.
  bool edits = false;          // The last of those.
  bool reports = false;        // More than a token.
  bool more_than_raw = false;  // More than raw log-probabilities of logits.
  bool spans = false;          // Room for the sums of raw log-probabilities.
  bool second_launch = false;  // Another launch after this one. See NeedsSecondLaunch.
};

// Without `args.params`, one row's parameters stand for all.
inline std::span<const RowParams> HostRows(const SampleArgs& args) {
  return {args.host_params, static_cast<size_t>(args.params == nullptr ? 1 : args.rows)};
}

Needs NeedsOf(const SampleArgs& args, bool defers_raw = false);
Needs NeedsOfSecondLaunch(const SampleArgs& args);

Layout LayoutOf(int vocabulary, const Needs& needs, const Plan& plan, Leg leg);

// The plan that should be quickest. It may not fit.
Plan ChoosePlan(const SampleArgs& args, const Needs& needs, const Limits& limits);

// The nearest plan that the GPU can run.
Plan FitPlan(Plan plan, int vocabulary, const Needs& needs, const Limits& limits);

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_PLAN_H_
