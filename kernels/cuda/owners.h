// Move-only owners of CUDA resources. Each is made on the current device.
#ifndef WARPLINE_KERNELS_CUDA_OWNERS_H_
#define WARPLINE_KERNELS_CUDA_OWNERS_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"

namespace warpline::kernels {

template <auto kRelease>
struct CudaDeleter {
  template <typename T>
  void operator()(T* resource) const {
    kRelease(resource);
  }
};

using DeviceMemory = std::unique_ptr<std::byte, CudaDeleter<cudaFree>>;
using PinnedMemory = std::unique_ptr<std::byte, CudaDeleter<cudaFreeHost>>;
using CudaStream = std::unique_ptr<CUstream_st, CudaDeleter<cudaStreamDestroy>>;
using CudaEvent = std::unique_ptr<CUevent_st, CudaDeleter<cudaEventDestroy>>;

absl::StatusOr<DeviceMemory> AllocateDevice(size_t bytes);

// Mapped into every device, at the same address as on the host.
absl::StatusOr<PinnedMemory> AllocatePinned(size_t bytes);

// Does not synchronise with the default stream.
absl::StatusOr<CudaStream> CreateStream();

absl::StatusOr<CudaEvent> CreateEvent(unsigned flags = cudaEventDefault);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_CUDA_OWNERS_H_
