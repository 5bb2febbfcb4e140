#include "kernels/sampling/cuda.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/cuda/owners.h"
#include "kernels/cuda/status.h"
#include "kernels/sampling/cuda_launch.h"
#include "kernels/sampling/draw.h"

namespace warpline::kernels {
namespace sampling {
namespace {

// Masked and edited rows pass through this much memory, most of which stays in the L2 cache.
constexpr int64_t kEditedBytes = int64_t{32} << 20;

std::span<const RowParams> HostParams(const SampleArgs& args) {
  return {args.host_params, static_cast<size_t>(args.rows)};
}

class Sampler final : public CudaSampler {
 public:
  Sampler(int multiprocessors, int most_blocks, DeviceMemory edited)
      : multiprocessors_(multiprocessors), most_blocks_(most_blocks), edited_(std::move(edited)) {}

  absl::Status Run(const SampleArgs& args, cudaStream_t stream) override {
    if (args.rows == 0) return absl::OkStatus();
    WARPLINE_RETURN_IF_ERROR(std::ranges::any_of(HostParams(args), HasEdits)
                                 ? EditAndDraw(args, stream)
                                 : LaunchDraw(args, PlanFor(args), stream));
    const auto asks = [](const RowParams& row) { return row.top_logprobs >= 0; };
    if (std::ranges::none_of(HostParams(args), asks)) return absl::OkStatus();
    return LaunchLogprobs(args, PlanFor(args), stream);
  }

 private:
  // The thresholds come from timing every cluster size on an H200.
  Plan PlanFor(const SampleArgs& args) const {
    int64_t largest_k = 0;
    bool whole_rows = false;  // Whether some row is read again in full.
    for (const RowParams& row : HostParams(args)) {
      const int32_t k = EffectiveTopK(row);
      const bool has_candidates = k > 0 && k < kMaxCandidates;
      whole_rows |= !has_candidates || row.top_logprobs >= 0;
      if (has_candidates) largest_k = std::max<int64_t>(largest_k, k);
    }
    // The more of a row is read again, the fewer rows may be under way if it is to stay in cache.
    const bool large_k = largest_k > (args.rows > multiprocessors_ ? 128 : 1024);
    const int most_tiles = whole_rows ? 32 : large_k ? 64 : kMaxTilesPerBlock;
    const int tiles = (args.vocabulary + kTile - 1) / kTile;
    const auto should_double = [&](int blocks) {
      if (2 * blocks > most_blocks_ || tiles < 8 * blocks) return false;
      // Fill the GPU, and twice over while blocks have much to do.
      const int fills = blocks <= (whole_rows ? 4 : 2) ? 2 : 1;
      return tiles > blocks * most_tiles || 2 * blocks * args.rows <= fills * multiprocessors_;
    };
    Plan plan;
    plan.candidates = std::clamp<int64_t>(4 * largest_k, 2048, kMaxCandidates);
    while (should_double(plan.blocks_per_row)) plan.blocks_per_row *= 2;
    return plan;
  }

  absl::Status EditAndDraw(const SampleArgs& args, cudaStream_t stream) {
    auto* edited = reinterpret_cast<float*>(edited_.get());
    const int64_t fit = kEditedBytes / ElementBytes(DType::kF32) / args.vocabulary;
    for (int64_t first = 0; first < args.rows; first += fit) {
      SampleArgs part = args;
      part.rows = std::min(fit, args.rows - first);
      part.input = static_cast<const std::byte*>(args.input) +
                   first * args.row_stride * ElementBytes(args.dtype);
      part.params += first;
      part.host_params += first;
      part.results += first;
      if (std::ranges::any_of(HostParams(part), HasEdits)) {
        WARPLINE_RETURN_IF_ERROR(LaunchEdit(part, edited, stream));
        part.input = edited;
        part.dtype = DType::kF32;
        part.row_stride = args.vocabulary;
      }
      WARPLINE_RETURN_IF_ERROR(LaunchDraw(part, PlanFor(part), stream));
    }
    return absl::OkStatus();
  }

  const int multiprocessors_;
  const int most_blocks_;  // In a cluster.
  const DeviceMemory edited_;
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
  WARPLINE_ASSIGN_OR_RETURN(DeviceMemory edited, AllocateDevice(sampling::kEditedBytes));
  return std::make_unique<sampling::Sampler>(multiprocessors, most_blocks, std::move(edited));
}

}  // namespace warpline::kernels
