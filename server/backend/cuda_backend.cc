#include "server/backend/cuda_backend.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/owners.h"
#include "kernels/cuda/status.h"
#include "kernels/cuda/support.h"
#include "kernels/gemm/cuda.h"
#include "kernels/head/cuda.h"
#include "kernels/sampling/cuda.h"
#include "kernels/screen/cuda.h"

namespace warpline::server {
namespace {

constexpr int64_t kPinnedBytes = Buffers::kInputBytes + Buffers::kOutputBytes;
constexpr int64_t kSlackBytes = kernels::CudaGemm::kSlackBytes;
constexpr int64_t kDeviceBytes =
    kPinnedBytes + Buffers::kScratchBytes + kernels::CudaGemm::kWorkspaceBytes;
static_assert(kernels::CudaSampler::kWorkspaceBytes <= kernels::CudaGemm::kWorkspaceBytes);
static_assert(kernels::CudaScreen::kMaxWorkspaceBytes <= kernels::CudaGemm::kWorkspaceBytes);

absl::Status NoUsableGpu(absl::string_view cause) {
  return absl::FailedPreconditionError(
      absl::StrCat("no usable GPU: ", cause, "; --backend cpu runs without one"));
}

// Why the runtime finds no devices.
std::string Explain(cudaError_t error) {
  int version = 0;
  cudaDriverGetVersion(&version);
  if (error != cudaErrorInsufficientDriver) return cudaGetErrorString(error);
  if (version == 0) return "NVIDIA's driver was not found (Warpline needs 580 or newer)";
  return absl::StrCat("NVIDIA's driver is too old: it is for CUDA ", version / 1000, ".",
                      version % 1000 / 10, ", and Warpline needs CUDA 13 (driver 580 or newer)");
}

class CudaStream : public Stream {
 public:
  CudaStream(int ordinal, kernels::CudaGemm& gemm) : ordinal_(ordinal), gemm_(gemm) {}

  absl::Status Open() {
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinal_));
    WARPLINE_ASSIGN_OR_RETURN(stream_, kernels::CreateStream());
    WARPLINE_ASSIGN_OR_RETURN(kernels_start_, kernels::CreateEvent());
    WARPLINE_ASSIGN_OR_RETURN(kernels_end_, kernels::CreateEvent());
    WARPLINE_ASSIGN_OR_RETURN(pinned_, kernels::AllocatePinned(kPinnedBytes));
    WARPLINE_ASSIGN_OR_RETURN(device_, kernels::AllocateDevice(kDeviceBytes + kSlackBytes));
    WARPLINE_ASSIGN_OR_RETURN(sampler_, kernels::CudaSampler::Create());
    WARPLINE_ASSIGN_OR_RETURN(screen_, kernels::CudaScreen::Create());
    WARPLINE_RETURN_IF_ERROR(kernels::LoadLogitsKernels());
    buffers_ = {
        .input = {pinned_.get(), device_.get()},
        .output = {pinned_.get() + Buffers::kInputBytes, device_.get() + Buffers::kInputBytes},
        .scratch = device_.get() + kPinnedBytes};
    return absl::OkStatus();
  }

  const Buffers& buffers() const override { return buffers_; }

  absl::StatusOr<Clock::duration> Run(absl::Span<const Command> commands) override {
    const absl::Status queued = Enqueue(commands);
    // Also after an error: what was queued still reads staging. And only an error that the stream
    // itself reports has killed the context.
    if (const cudaError_t error = cudaStreamSynchronize(stream_.get()); error != cudaSuccess) {
      return absl::UnavailableError(absl::StrCat("the GPU failed: ", cudaGetErrorString(error)));
    }
    WARPLINE_RETURN_IF_ERROR(queued);
    float milliseconds = 0;
    if (std::ranges::any_of(commands, IsKernel)) {
      WARPLINE_RETURN_IF_CUDA_ERROR(
          cudaEventElapsedTime(&milliseconds, kernels_start_.get(), kernels_end_.get()));
    }
    return std::chrono::nanoseconds(static_cast<int64_t>(milliseconds * 1e6));
  }

  void Mark(const char* stage) override {
    if (marked_) nvtxRangePop();
    marked_ = stage != nullptr;
    if (marked_) nvtxRangePushA(stage);
  }

 private:
  absl::Status Enqueue(absl::Span<const Command> commands) {
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinal_));
    const auto kernel_count = std::ranges::count_if(commands, IsKernel);
    int64_t launched = 0;
    for (const Command& command : commands) {
      if (IsKernel(command) && launched == 0) {
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventRecord(kernels_start_.get(), stream_.get()));
      }
      WARPLINE_RETURN_IF_ERROR(std::visit([this](const auto& args) { return Add(args); }, command));
      if (IsKernel(command) && ++launched == kernel_count) {
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventRecord(kernels_end_.get(), stream_.get()));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Add(const Copy& copy) {
    return kernels::CudaStatus(
        cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream_.get()),
        "cudaMemcpyAsync");
  }
  absl::Status Add(const kernels::GemmArgs& args) {
    return gemm_.Run(args, workspace(), stream_.get());
  }
  absl::Status Add(const kernels::LogitsArgs& args) {
    return kernels::LaunchLogits(args, stream_.get());
  }
  absl::Status Add(const kernels::SampleArgs& args) {
    return sampler_->Run(args, workspace(), stream_.get());
  }
  absl::Status Add(const kernels::BuildScreenArgs& args) {
    return screen_->Build(args, stream_.get());
  }
  absl::Status Add(const kernels::ScreenArgs& args) {
    return screen_->Run(args, workspace(), stream_.get());
  }

  std::byte* workspace() const { return buffers_.scratch + Buffers::kScratchBytes; }

  const int ordinal_;
  kernels::CudaGemm& gemm_;
  kernels::CudaStream stream_;
  kernels::CudaEvent kernels_start_;
  kernels::CudaEvent kernels_end_;
  kernels::PinnedMemory pinned_;
  kernels::DeviceMemory device_;
  std::unique_ptr<kernels::CudaSampler> sampler_;
  std::unique_ptr<kernels::CudaScreen> screen_;
  Buffers buffers_;
  bool marked_ = false;
};

class CudaBackend : public Backend {
 public:
  absl::Status AddDevice(int ordinal, const CudaOptions& options) {
    cudaDeviceProp properties;
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&properties, ordinal));
    const DeviceInfo info{properties.name, absl::StrCat(properties.major, ".", properties.minor),
                          static_cast<int64_t>(properties.totalGlobalMem)};
    if (const absl::Status status = kernels::CheckSupported(properties); !status.ok()) {
      return NoUsableGpu(status.message());
    }
    if (!devices_.empty() && devices_.front().name != info.name) {
      return absl::FailedPreconditionError(absl::StrCat("--devices mixes ", devices_.front().name,
                                                        " and ", info.name, "; use one model"));
    }
    // One for each GPU, however often it is listed, since planning takes time and memory.
    if (!gemms_.contains(ordinal)) {
      WARPLINE_RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinal));
      WARPLINE_ASSIGN_OR_RETURN(gemms_[ordinal],
                                kernels::CudaGemm::Create({.use_cublas = options.use_cublas}));
      // With no rows to plan for, this only says whether planning works.
      if (const absl::Status status = gemms_[ordinal]->Plan({}).status(); !status.ok()) {
        options.on_no_cublas(status);
      }
    }
    ordinals_.push_back(ordinal);
    devices_.push_back(info);
    return absl::OkStatus();
  }

  std::string name() const override { return "cuda"; }
  const std::vector<DeviceInfo>& devices() const override { return devices_; }
  MemoryUse memory() const override { return memory_; }

  absl::StatusOr<int64_t> FreeBytes() const override {
    int64_t least = INT64_MAX;
    for (const int ordinal : ordinals_) {
      size_t free = 0;
      size_t total = 0;
      WARPLINE_RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinal));
      WARPLINE_RETURN_IF_CUDA_ERROR(cudaMemGetInfo(&free, &total));
      least = std::min<int64_t>(least, free / std::ranges::count(ordinals_, ordinal));
    }
    return least;
  }

  bool ScreenPays(const kernels::ScreenedHead& head,
                  std::span<const kernels::RowParams> rows) const override {
    return kernels::CudaScreen::Pays(head, rows);
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream(int device) override {
    auto stream = std::make_unique<CudaStream>(ordinals_[device], *gemms_[ordinals_[device]]);
    WARPLINE_RETURN_IF_ERROR(stream->Open());
    memory_.pinned_bytes += kPinnedBytes;
    memory_.device_bytes += kDeviceBytes;
    return stream;
  }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int device, int64_t bytes) override {
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinals_[device]));
    WARPLINE_ASSIGN_OR_RETURN(kernels::DeviceMemory memory,
                              kernels::AllocateDevice(bytes + kSlackBytes));
    memory_.device_bytes += bytes;
    return std::shared_ptr<std::byte>(std::move(memory));
  }

  absl::StatusOr<Claim<Backend>> Pin(std::byte* start, int64_t bytes) override {
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinals_.front()));
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaHostRegister(start, bytes, cudaHostRegisterPortable));
    return Claim<Backend>([start, ordinal = ordinals_.front()] {
      cudaSetDevice(ordinal);
      cudaHostUnregister(start);
    });
  }

 private:
  std::vector<int> ordinals_;
  std::vector<DeviceInfo> devices_;
  std::map<int, std::unique_ptr<kernels::CudaGemm>> gemms_;  // By ordinal.
  MemoryUse memory_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(const CudaOptions& options) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return NoUsableGpu(Explain(error));
  }
  auto backend = std::make_unique<CudaBackend>();
  for (const int ordinal : options.devices) {
    if (ordinal >= count) {
      return absl::InvalidArgumentError(
          absl::StrCat("--devices: there is no GPU ", ordinal, "; this machine shows ", count));
    }
    WARPLINE_RETURN_IF_ERROR(backend->AddDevice(ordinal, options));
  }
  return backend;
}

}  // namespace warpline::server
