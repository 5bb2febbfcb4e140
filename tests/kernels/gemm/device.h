#ifndef WARPLINE_TESTS_KERNELS_GEMM_DEVICE_H_
#define WARPLINE_TESTS_KERNELS_GEMM_DEVICE_H_

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstddef>

#include "kernels/cuda/owners.h"
#include "kernels/gemm/cuda.h"

namespace warpline::testing {

// A stream and its workspace, as a lane of the server has them.
class TestLane {
 public:
  cudaStream_t stream() const { return stream_.get(); }
  void* workspace() const { return workspace_.get(); }

  // Copies in any direction, after what the stream holds, and waits.
  void Copy(void* to, const void* from, size_t bytes) const {
    EXPECT_EQ(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), cudaSuccess);
    EXPECT_EQ(cudaStreamSynchronize(stream()), cudaSuccess);
  }

  kernels::DeviceMemory Upload(const void* from, size_t bytes) const {
    kernels::DeviceMemory memory = kernels::AllocateDevice(bytes).value();
    if (bytes > 0) Copy(memory.get(), from, bytes);
    return memory;
  }

 private:
  kernels::CudaStream stream_ = kernels::CreateStream().value();
  kernels::DeviceMemory workspace_ =
      kernels::AllocateDevice(kernels::CudaGemm::kWorkspaceBytes).value();
};

}  // namespace warpline::testing

#endif  // WARPLINE_TESTS_KERNELS_GEMM_DEVICE_H_
