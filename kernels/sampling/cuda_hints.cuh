// A row's mask and edits are found through its parameters, so reading them would wait for memory
// twice. The host knows roughly where they are, and the blocks fetch them to a cache at once.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_HINTS_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_HINTS_CUH_

#include <cstdint>

#include "kernels/sampling/cuda_cluster.cuh"

namespace warpline::kernels::sampling {

// `address` is a pointer, or one as an integer.
template <typename Address>
__device__ void Prefetch(Address address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Fetches this block's share, up to a cache line for each thread. It changes no result.
__device__ inline void Follow(const Hint& hint) {
  const uint32_t offset = Thread() * 128;
  const uint32_t block = kHasClusters ? blockIdx.x : Deal::row() * Deal::size() + Deal::rank();
  const uintptr_t address = hint.begin + block * hint.share + offset;
  if (offset < hint.share && address < hint.end) Prefetch(address);
}

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_HINTS_CUH_
