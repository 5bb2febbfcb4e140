#include "kernels/python/native/cuda_kernels.h"

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "kernels/cuda/status.h"
#include "kernels/cuda/support.h"
#include "kernels/head/cuda.h"
#include "kernels/python/native/device.h"

namespace warpline::library {
namespace {

template <typename Kernel>
class PerDevice {
 public:
  using Loaded = std::map<int, std::shared_ptr<Kernel>>;

  // Never destroyed, since the CUDA runtime may be gone by then.
  static PerDevice& Instance() {
    static auto* const instance = new PerDevice;
    return *instance;
  }

  template <typename Create>
  absl::StatusOr<std::shared_ptr<Kernel>> Get(int ordinal, Create create) {
    const std::lock_guard lock(mutex_);
    if (const auto found = loaded_.find(ordinal); found != loaded_.end()) return found->second;
    // Loading makes calls that a capture forbids by default, though none uses its stream.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaThreadExchangeStreamCaptureMode(&mode));
    const absl::Cleanup restore = [&mode] { cudaThreadExchangeStreamCaptureMode(&mode); };
    cudaDeviceProp properties;
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&properties, ordinal));
    WARPLINE_RETURN_IF_ERROR(kernels::CheckSupported(properties));
    WARPLINE_ASSIGN_OR_RETURN(std::shared_ptr<Kernel> kernel, create());
    return loaded_[ordinal] = std::move(kernel);
  }

  Loaded Copy() {
    const std::lock_guard lock(mutex_);
    return loaded_;
  }

  Loaded Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(loaded_, {});
  }

 private:
  std::mutex mutex_;
  Loaded loaded_;
};

using Gemms = PerDevice<kernels::CudaGemm>;

std::atomic<bool> use_cublas = true;

}  // namespace

absl::StatusOr<std::shared_ptr<kernels::CudaSampler>> SamplerOn(int ordinal) {
  return PerDevice<kernels::CudaSampler>::Instance().Get(ordinal, kernels::CudaSampler::Create);
}

absl::StatusOr<std::shared_ptr<RowKernels>> RowKernelsOn(int ordinal) {
  return PerDevice<RowKernels>::Instance().Get(ordinal, RowKernels::Create);
}

absl::StatusOr<std::shared_ptr<kernels::CudaGemm>> GemmOn(int ordinal) {
  return Gemms::Instance().Get(ordinal, []() -> absl::StatusOr<std::unique_ptr<kernels::CudaGemm>> {
    WARPLINE_RETURN_IF_ERROR(kernels::LoadLogitsKernels());
    return kernels::CudaGemm::Create({.use_cublas = use_cublas, .guest = true});
  });
}

absl::StatusOr<std::shared_ptr<kernels::CudaScreen>> ScreenOn(int ordinal) {
  return PerDevice<kernels::CudaScreen>::Instance().Get(ordinal, kernels::CudaScreen::Create);
}

void Start(const Settings& settings) { use_cublas = settings.use_cublas; }

void AwaitBackground() {
  for (const auto& [ordinal, gemm] : Gemms::Instance().Copy()) gemm->AwaitPlans();
}

void Stop() {
  use_cublas = false;
  Gemms::Instance().Take();
}

}  // namespace warpline::library
