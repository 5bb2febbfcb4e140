#include "tests/kernels/screen/device.h"

#include <gtest/gtest.h>

#include <cstring>
#include <new>

#include "kernels/gemm/cpu.h"
#include "kernels/sampling/cpu.h"
#include "kernels/screen/cpu.h"

#ifdef WARPLINE_CUDA
#include "kernels/cuda/owners.h"
#include "kernels/gemm/cuda.h"
#include "kernels/sampling/cuda.h"
#include "kernels/screen/cuda.h"
#endif

namespace warpline::kernels::screen {
namespace {

class CpuDevice : public Device {
 public:
  std::shared_ptr<std::byte> Allocate(int64_t bytes) override {
    static constexpr std::align_val_t kAlignment{256};
    return {static_cast<std::byte*>(operator new(RoundUp(bytes, 16), kAlignment)),
            [](std::byte* memory) { operator delete(memory, kAlignment); }};
  }
  void Copy(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }
  void Run(const BuildScreenArgs& args) override { BuildScreenOnCpu(args, pool_); }
  void Run(const ScreenArgs& args) override { ScreenOnCpu(args, pool_); }
  void Run(const GemmArgs& args) override { GemmOnCpu(args, pool_); }
  void Run(const SampleArgs& args) override { SampleOnCpu(args, pool_); }

 private:
  ThreadPool pool_{2};
};

#ifdef WARPLINE_CUDA
class CudaDevice : public Device {
 public:
  std::shared_ptr<std::byte> Allocate(int64_t bytes) override {
    return AllocateDevice(RoundUp(bytes, 16)).value();
  }
  void Copy(void* to, const void* from, int64_t bytes) override {
    EXPECT_EQ(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), cudaSuccess);
    EXPECT_EQ(cudaStreamSynchronize(stream_.get()), cudaSuccess);
  }
  void Run(const BuildScreenArgs& args) override { Expect(screen_->Build(args, stream_.get())); }
  void Run(const ScreenArgs& args) override {
    const int64_t bytes = CudaScreen::WorkspaceBytes(args);
    EXPECT_LE(bytes, CudaScreen::kMaxWorkspaceBytes);
    const std::shared_ptr<std::byte> workspace = Allocate(bytes);
    EXPECT_EQ(cudaMemsetAsync(workspace.get(), 0xfe, bytes, stream_.get()), cudaSuccess);
    Expect(screen_->Run(args, workspace.get(), stream_.get()));
    EXPECT_EQ(cudaStreamSynchronize(stream_.get()), cudaSuccess);
  }
  void Run(const GemmArgs& args) override {
    Expect(gemm_->Run(args, gemm_workspace_.get(), stream_.get()));
  }
  void Run(const SampleArgs& args) override {
    Expect(sampler_->Run(args, gemm_workspace_.get(), stream_.get()));
  }

 private:
  static void Expect(const absl::Status& status) { EXPECT_TRUE(status.ok()) << status; }

  CudaStream stream_ = CreateStream().value();
  std::unique_ptr<CudaScreen> screen_ = CudaScreen::Create().value();
  std::unique_ptr<CudaGemm> gemm_ = CudaGemm::Create({.use_cublas = false}).value();
  std::unique_ptr<CudaSampler> sampler_ = CudaSampler::Create().value();
  DeviceMemory gemm_workspace_ = AllocateDevice(CudaGemm::kWorkspaceBytes).value();
};
#endif

}  // namespace

std::unique_ptr<Device> Device::Cpu() { return std::make_unique<CpuDevice>(); }

std::unique_ptr<Device> Device::Cuda() {
#ifdef WARPLINE_CUDA
  return std::make_unique<CudaDevice>();
#else
  return nullptr;
#endif
}

}  // namespace warpline::kernels::screen
