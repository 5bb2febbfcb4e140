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
  Sampler(int multiprocessors, DeviceMemory edited)
      : multiprocessors_(multiprocessors), edited_(std::move(edited)) {}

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
  Plan PlanFor(const SampleArgs& args) const {
    int64_t largest_k = 0;
    for (const RowParams& row : HostParams(args)) {
      if (row.top_k < kMaxCandidates) largest_k = std::max<int64_t>(largest_k, row.top_k);
    }
    Plan plan;
    plan.candidates = std::clamp<int64_t>(4 * largest_k, 2048, kMaxCandidates);
    const int tiles = (args.vocabulary + kTile - 1) / kTile;
    int32_t& blocks = plan.blocks_per_row;
    while (tiles > blocks * kMaxTilesPerBlock) blocks *= 2;
    while (blocks < 16 && tiles >= 8 * blocks && blocks * args.rows <= multiprocessors_) {
      blocks *= 2;
    }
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
  WARPLINE_RETURN_IF_ERROR(sampling::PrepareKernels());
  WARPLINE_ASSIGN_OR_RETURN(DeviceMemory edited, AllocateDevice(sampling::kEditedBytes));
  return std::make_unique<sampling::Sampler>(multiprocessors, std::move(edited));
}

}  // namespace warpline::kernels
