#include "kernels/sampling/cuda.h"

#include <algorithm>
#include <span>

#include "kernels/cuda/status.h"
#include "kernels/sampling/cuda_launch.h"
#include "kernels/sampling/report.h"

namespace warpline::kernels {
namespace sampling {
namespace {

class Sampler final : public CudaSampler {
 public:
  Sampler(int multiprocessors, int most_blocks)
      : multiprocessors_(multiprocessors), most_blocks_(most_blocks) {}

  absl::Status Run(const SampleArgs& args, cudaStream_t stream) override {
    return args.rows == 0 ? absl::OkStatus() : LaunchRows(args, PlanFor(args), stream);
  }

 private:
  // The thresholds come from timing every cluster size on an H200.
  Plan PlanFor(const SampleArgs& args) const {
    int64_t largest_k = 0;    // The most first tokens that some row gathers.
    bool whole_rows = false;  // Whether some row is read again in full.
    for (const RowParams& row : std::span(args.host_params, args.rows)) {
      const int32_t k = row.task == RowTask::kTop ? row.list_size : EffectiveTopK(row);
      const bool has_candidates = k > 0 && k < kMaxCandidates;
      const bool filters = row.task == RowTask::kDraw || NeedsKeptSet(row);
      whole_rows |= (filters && !has_candidates) ||
                    (args.kind == InputKind::kProbs && WantsLogprobs(row, LogprobsMode::kRaw));
      largest_k = std::max<int64_t>({largest_k, has_candidates ? k : 0, row.list_size});
    }
    // The more of a row is read again, the fewer rows may be under way if it is to stay in cache.
    const bool large_k = largest_k > (args.rows > multiprocessors_ ? 128 : 1024);
    const Needs needs = NeedsOf(args);
    const bool plain = !needs.editor && !needs.reports;
    int most_tiles = whole_rows || large_k ? 64 : kMaxTilesPerBlock;
    if (whole_rows && plain) most_tiles = 32;
    const int tiles = (args.vocabulary + kTile - 1) / kTile;
    const auto should_double = [&](int blocks) {
      if (2 * blocks > most_blocks_ || tiles < 8 * blocks) return false;
      // Fill the GPU, and twice over while blocks have much to do.
      const int fills = blocks <= (whole_rows && plain ? 4 : 2) ? 2 : 1;
      return tiles > blocks * most_tiles || 2 * blocks * args.rows <= fills * multiprocessors_;
    };
    Plan plan;
    plan.candidates = std::clamp<int64_t>(4 * largest_k, 2048, kMaxCandidates);
    while (should_double(plan.blocks_per_row)) plan.blocks_per_row *= 2;
    // Spreading reads all of a row again. That pays if most of it holds candidates anyway, or if
    // the GPU has time to spare.
    const int sparsest = args.rows > multiprocessors_ ? 27 : 32;
    plan.spread = largest_k > kLargestKForWholeGroups &&
                  (sparsest * largest_k > args.vocabulary || (largest_k > 2000 && args.rows <= 8));
    return plan;
  }

  const int multiprocessors_;
  const int most_blocks_;  // In a cluster.
};

}  // namespace
}  // namespace sampling

absl::StatusOr<std::unique_ptr<CudaSampler>> CudaSampler::Create() {
  int device = 0;
  int multiprocessors = 0;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDevice(&device));
  WARPLINE_RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  WARPLINE_ASSIGN_OR_RETURN(const int most_blocks, sampling::PrepareKernels());
  if (most_blocks < 8) {
    return absl::FailedPreconditionError(
        "the sampler needs clusters of 8 blocks; this GPU, or this slice of one, has fewer");
  }
  return std::make_unique<sampling::Sampler>(multiprocessors, most_blocks);
}

}  // namespace warpline::kernels
