#include "kernels/cuda/owners.h"

#include "kernels/cuda/status.h"

namespace warpline::kernels {

absl::StatusOr<DeviceMemory> AllocateDevice(size_t bytes) {
  void* memory = nullptr;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaMalloc(&memory, bytes));
  return DeviceMemory(static_cast<std::byte*>(memory));
}

absl::StatusOr<PinnedMemory> AllocatePinned(size_t bytes) {
  void* memory = nullptr;
  WARPLINE_RETURN_IF_CUDA_ERROR(
      cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped));
  return PinnedMemory(static_cast<std::byte*>(memory));
}

absl::StatusOr<CudaStream> CreateStream() {
  cudaStream_t stream = nullptr;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return CudaStream(stream);
}

absl::StatusOr<CudaEvent> CreateEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventCreateWithFlags(&event, flags));
  return CudaEvent(event);
}

}  // namespace warpline::kernels
