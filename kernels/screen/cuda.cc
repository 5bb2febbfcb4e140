#include "kernels/screen/cuda.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/status.h"
#include "kernels/gemm/mma/gemm.h"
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
      bits(args.bits == 0 ? QuickestBits(args.head, HostRows(args.sample)) : args.bits) {
  const auto take = [&]<typename T>(T*& array, int64_t count) {
    if (memory != nullptr) array = reinterpret_cast<T*>(static_cast<std::byte*>(memory) + bytes);
    bytes += RoundUp(count * sizeof(T), 256);
  };
  const Format format = args.head.format();
  take(progress, 1);
  take(hidden_codes, format.chunks() * quads * kQuadChunkBytes);
  take(group_guesses, args.rows() * kGroups);
  take(segment_uppers, args.rows() * format.segments());
  take(plain, args.rows() * format.segments());
}

namespace {

absl::Status CheckShape(const ScreenedHead& head) {
  if (CanScreen(head.tokens, head.width)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "screen: the head is [", head.tokens, ", ", head.width, "]; it needs 1 to ", kMaxVocabulary,
      " rows, whose length is a multiple of 8 up to ", kMaxScreenedWidth));
}

// Whether Rough has warp-group products on the current device.
bool OnHopper() {
  int device = 0;
  int major = 0;
  return cudaGetDevice(&device) == cudaSuccess &&
         cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) == cudaSuccess &&
         major == 9;
}

class DeviceScreen final : public CudaScreen {
 public:
  DeviceScreen(const DeviceLimits& limits, const MmaGemm& gemm) : limits_(limits), gemm_(gemm) {}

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
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchRough(args, workspace, limits_, stream));
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchExact(args, workspace, limits_, stream));
    return gemm_.RunIf(&workspace.progress->needs_dense, args.dense(), stream);
  }

 private:
  const DeviceLimits limits_;
  const MmaGemm gemm_;
};

}  // namespace
}  // namespace screen

int64_t CudaScreen::WorkspaceBytes(const ScreenArgs& args) {
  return screen::Workspace(args, nullptr).bytes;
}

// The thresholds come from screen_gpu.py on an H200. The screen adds about 10 µs to a launch, and
// more with more rows. On smaller heads it saves little, and falling back would take over 1.7 times
// as long as the dense path.
bool CudaScreen::Pays(const ScreenedHead& head, std::span<const RowParams> rows) {
  if (!screen::LikelyToScreen(head, rows)) return false;
  const int64_t mebiweights = head.tokens * head.width >> 20;
  if (rows.size() <= 16) return mebiweights >= 64;
  if (rows.size() <= 32) return mebiweights >= 128;
  if (!screen::OnHopper()) return false;
  // On a narrow head, writing so many rows of bounds takes a third as long as reading all 8 bits.
  if (screen::QuickestBits(head, rows) < screen::kCodeBits) return mebiweights >= 128;
  return mebiweights >= 256 && head.width >= 2048;
}

absl::StatusOr<std::unique_ptr<CudaScreen>> CudaScreen::Create() {
  WARPLINE_ASSIGN_OR_RETURN(const DeviceLimits limits, CurrentDeviceLimits());
  WARPLINE_ASSIGN_OR_RETURN(const MmaGemm gemm, MmaGemm::Create(limits));
  WARPLINE_RETURN_IF_CUDA_ERROR(screen::LoadRounding());
  WARPLINE_RETURN_IF_CUDA_ERROR(screen::LoadRough(limits));
  WARPLINE_RETURN_IF_CUDA_ERROR(screen::LoadExact());
  return std::make_unique<screen::DeviceScreen>(limits, gemm);
}

}  // namespace warpline::kernels
