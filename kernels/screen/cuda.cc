#include "kernels/screen/cuda.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/status.h"
#include "kernels/gemm/mma/gemm.h"
#include "kernels/sampling/cuda.h"
#include "kernels/screen/cuda/budget.h"
#include "kernels/screen/cuda/launch.h"
#include "kernels/screen/forecast.h"

namespace warpline::kernels {
namespace screen {
namespace {

std::span<const RowParams> HostRows(const SampleArgs& args) {
  return {args.host_params, static_cast<size_t>(args.host_params == nullptr ? 0 : args.rows)};
}

}  // namespace

Workspace::Workspace(const ScreenArgs& args, void* memory)
    : quads(*std::ranges::lower_bound(kQuadCounts, DivideUp(args.rows(), 4))),
      bits(args.bits == 0 ? QuickestBits(args.head, HostRows(args.sample)) : args.bits),
      short_bounds(WantsShortBounds(args.head, HostRows(args.sample))) {
  const auto take = [&]<typename T>(T*& array, int64_t count) {
    if (memory != nullptr) array = reinterpret_cast<T*>(static_cast<std::byte*>(memory) + bytes);
    bytes += RoundUp(count * sizeof(T), 256);
  };
  const Format format = args.head.format();
  take(progress, 1);
  take(for_sampler, 0);
  const int64_t least_bytes = bytes + CudaSampler::kWorkspaceBytes;
  take(hidden_codes, format.chunks() * quads * kQuadChunkBytes);
  take(group_guesses, args.rows() * kGroups);
  take(segment_uppers, args.rows() * format.segments());
  take(plain, args.rows() * format.segments());
  take(survivors, args.rows() * kMostSurvivors);
  take(listed_sums, short_bounds ? kMostListingBlocks * kMostCandidates : 0);
  take(listed_counts, kMostListingBlocks);
  bytes = std::max(bytes, least_bytes);
}

namespace {

absl::Status CheckShape(const ScreenedHead& head) {
  if (CanScreen(head.tokens, head.width)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "screen: the head is [", head.tokens, ", ", head.width, "]; it needs 1 to ", kMaxVocabulary,
      " rows, whose length is a multiple of 8 up to ", kMaxScreenedWidth));
}

// Of the current device's compute capability, or 0 if there is no device.
int CurrentMajor() {
  int device = 0;
  int major = 0;
  if (cudaGetDevice(&device) != cudaSuccess) return 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  return major;
}

class DeviceScreen final : public CudaScreen {
 public:
  DeviceScreen(const Gpu& gpu, const MmaGemm& gemm, std::unique_ptr<CudaSampler> sampler)
      : gpu_(gpu), gemm_(gemm), sampler_(std::move(sampler)) {}

  absl::Status Build(const BuildScreenArgs& args, cudaStream_t stream) const override {
    WARPLINE_RETURN_IF_ERROR(CheckShape(args.head));
    if (args.first == 0) WARPLINE_RETURN_IF_CUDA_ERROR(LaunchChooseColumns(args.head, stream));
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchRoundTokens(args, stream));
    return absl::OkStatus();
  }

  absl::Status Run(const ScreenArgs& args, void* memory, cudaStream_t stream) const override {
    WARPLINE_RETURN_IF_ERROR(CheckShape(args.head));
    if (args.sample.rows > kMaxScreenedRows) {
      return absl::InvalidArgumentError(absl::StrCat(
          "screen: a launch takes up to ", kMaxScreenedRows, " rows, not ", args.sample.rows));
    }
    if (args.bits != 0 && (args.bits < kFewestBits || args.bits > kCodeBits)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "screen: bits is ", args.bits, "; it must be 0, or ", kFewestBits, " to ", kCodeBits));
    }
    if (args.rows() == 0) return absl::OkStatus();
    const Workspace workspace(args, memory);
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchPrepare(args, workspace, stream));
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchRough(args, workspace, gpu_, stream));
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchExact(args, workspace, gpu_, stream));
    WARPLINE_RETURN_IF_ERROR(gemm_.RunIf(&workspace.progress->needs_dense, args.dense(), stream));
    SampleArgs sample = args.sample;
    sample.only_if = &workspace.progress->needs_sampler;
    return sampler_->Run(sample, workspace.for_sampler, stream);
  }

 private:
  const Gpu gpu_;
  const MmaGemm gemm_;
  const std::unique_ptr<CudaSampler> sampler_;
};

}  // namespace
}  // namespace screen

int64_t CudaScreen::WorkspaceBytes(const ScreenArgs& args) {
  return screen::Workspace(args, nullptr).bytes;
}

bool CudaScreen::Pays(const ScreenedHead& head, std::span<const RowParams> rows) {
  static constexpr RowParams kCheapest[] = {{.top_k = 1}};
  if (rows.empty()) rows = kCheapest;
  if (!screen::LikelyToScreen(head, rows)) return false;
  const int major = screen::CurrentMajor();
  // Without Hopper's warp-group products, more rows might not keep up with memory.
  if (rows.size() > 16 && major != 9) return false;
  // Every row has as many blocks, so the one with the most guesses sets the time.
  int k = 1;
  for (const RowParams& row : rows) k = std::max(k, screen::ScreenedTopK(row));
  const int guesses = k * rows.size();
  const int bits = screen::QuickestBits(head, rows);
  const screen::Budget budget(head, rows.size(), bits, major);
  // The candidates that share a group with a guess are urgent too. This allows for twice as many.
  const double urgent =
      guesses + 2 * screen::ExpectedCandidates(head, rows, bits) * k / screen::kGroups;
  return budget.Covers(guesses) && urgent <= budget.candidates();
}

absl::StatusOr<std::unique_ptr<CudaScreen>> CudaScreen::Create() {
  WARPLINE_ASSIGN_OR_RETURN(const DeviceLimits limits, CurrentDeviceLimits());
  WARPLINE_ASSIGN_OR_RETURN(const MmaGemm gemm, MmaGemm::Create(limits));
  WARPLINE_ASSIGN_OR_RETURN(auto sampler, CudaSampler::Create());
  const screen::Gpu gpu = {limits, screen::CurrentMajor()};
  WARPLINE_RETURN_IF_CUDA_ERROR(screen::LoadRounding());
  WARPLINE_RETURN_IF_CUDA_ERROR(screen::LoadRough(gpu));
  WARPLINE_RETURN_IF_CUDA_ERROR(screen::LoadExact(gpu));
  return std::make_unique<screen::DeviceScreen>(gpu, gemm, std::move(sampler));
}

}  // namespace warpline::kernels
