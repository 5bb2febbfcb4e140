// A failure ends the process with its message: a benchmark has nothing else to do.
#include <cstdlib>
#include <iostream>

#include "kernels/cuda/owners.h"
#include "kernels/gemm/cuda.h"
#include "kernels/head/cuda.h"
#include "kernels/sampling/cuda.h"

namespace warpline::kernels {

struct Gpu {
  std::unique_ptr<CudaSampler> sampler = CudaSampler::Create().value();
  std::unique_ptr<CudaGemm> gemm = CudaGemm::Create({}).value();
  DeviceMemory workspace = AllocateDevice(CudaGemm::kWorkspaceBytes).value();
};

static void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::abort();
}

extern "C" Gpu* NewGpu() { return new Gpu; }

extern "C" void SampleOnGpu(Gpu* gpu, const SampleArgs* args, cudaStream_t stream) {
  Check(gpu->sampler->Run(*args, gpu->workspace.get(), stream));
}

extern "C" void WriteLogits(const LogitsArgs* args, cudaStream_t stream) {
  Check(LaunchLogits(*args, stream));
}

extern "C" void PlanGemm(Gpu* gpu, const GemmArgs* args) { Check(gpu->gemm->Plan(*args).status()); }

extern "C" void RunGemm(Gpu* gpu, const GemmArgs* args, cudaStream_t stream) {
  Check(gpu->gemm->Run(*args, gpu->workspace.get(), stream));
}

}  // namespace warpline::kernels
