// A row's mask and edits are found through its parameters, so reading them would wait for memory
// twice. The host knows roughly where they are, and the blocks fetch them to a cache at once.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_HINTS_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_HINTS_CUH_

#include <algorithm>
#include <cstdint>

#include "kernels/sampling/cuda_team.cuh"

namespace warpline::kernels::sampling {

// `address` is a pointer, or one as an integer.
template <typename Address>
__device__ void Prefetch(Address address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The bytes in which a launch's rows have their masks, or their edits. It changes no result.
class Hint {
 public:
  // Nothing if `first` is negative.
  template <typename T>
  void Include(const T* array, int64_t first, int64_t count) {
    if (first < 0 || count == 0) return;
    begin_ = std::min(begin_, reinterpret_cast<uintptr_t>(array + first));
    end_ = std::max(end_, reinterpret_cast<uintptr_t>(array + first + count));
  }

  void ShareAmong(int64_t blocks) { share_ = begin_ < end_ ? (end_ - begin_ - 1) / blocks + 1 : 0; }

  // Fetches this block's share, up to a cache line for each thread.
  __device__ void Follow() const {
    const uint32_t offset = Thread() * 128;
    const uintptr_t address = begin_ + blockIdx.x * share_ + offset;
    if (offset < share_ && address < end_) Prefetch(address);
  }

 private:
  uintptr_t begin_ = UINTPTR_MAX;
  uintptr_t end_ = 0;
  uint64_t share_ = 0;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_HINTS_CUH_
