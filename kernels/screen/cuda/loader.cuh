// How one warp of Rough copies bytes to shared memory and tells a barrier. This is all that differs
// between GPUs: with a copy engine one lane gives it orders, and without one all the lanes copy.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_LOADER_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_LOADER_CUH_

#include <cstdint>

#include "kernels/screen/cuda/layout.h"
#include "kernels/screen/cuda/ptx.cuh"

namespace warpline::kernels::screen::loader {

// What a barrier waits for in each phase.
inline constexpr int kArrivals = ptx::kHasCopyEngine ? 1 : kWarpSize + 1;

// Whether this lane of a converged warp loads. All that do make each of the calls below.
__device__ inline bool TakesPart() { return !ptx::kHasCopyEngine || ptx::Elect(); }

// True in one of them.
__device__ inline bool Leads() { return ptx::kHasCopyEngine || threadIdx.x % kWarpSize == 0; }

// The leader's `value`.
__device__ inline int FromLeader(int value) {
  return ptx::kHasCopyEngine ? value : ptx::Uniform(value);
}

// Starts copying a multiple of 512 bytes. The copy engine follows a cache policy if there is one.
template <typename... Policy>
__device__ void Copy(uint32_t to, const int8_t* from, int bytes, uint32_t barrier,
                     [[maybe_unused]] Policy... policy) {
  if constexpr (ptx::kHasCopyEngine) {
    ptx::CopyBytes(to, from, bytes, barrier, policy...);
  } else {
#pragma unroll 4
    for (int at = threadIdx.x % kWarpSize * 16; at < bytes; at += kWarpSize * 16) {
      ptx::CopyPiece(to + at, from + at, true);
    }
  }
}

// Ends the barrier's phase once the copies that name it, `bytes` in all, have arrived. Its waiters
// then also see what the leader has written.
__device__ inline void EndPhase(uint32_t barrier, int bytes) {
  if constexpr (ptx::kHasCopyEngine) {
    ptx::ArriveExpecting(barrier, bytes);
  } else {
    ptx::ArriveAfterPieces(barrier);
    // No lane may fall a whole phase behind in its waits.
    __syncwarp();
    if (Leads()) ptx::Arrive(barrier);
  }
}

// Comes before the warp ends.
__device__ inline void Finish() {
  if constexpr (!ptx::kHasCopyEngine) ptx::WaitForAllPieces();
}

}  // namespace warpline::kernels::screen::loader

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_LOADER_CUH_
