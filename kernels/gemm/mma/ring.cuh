// The shared memory of a block: a ring of stages, which some warps fill and the others multiply.
#ifndef WARPLINE_KERNELS_GEMM_MMA_RING_CUH_
#define WARPLINE_KERNELS_GEMM_MMA_RING_CUH_

#include <cstdint>

#include "kernels/gemm/mma/ptx.cuh"
#include "kernels/gemm/mma/tiling.h"

namespace warpline::kernels::mma {

inline constexpr int kWarpSize = 32;

// A position in the ring. A stage has one barrier for "full" and one for "free".
class Ring {
 public:
  __device__ Ring(uint32_t shared, int stages, int stage_bytes)
      : shared_(shared), stages_(stages), stage_bytes_(stage_bytes) {}

  // For one thread. A fixed count makes this straight-line code, which every copy waits for.
  __device__ void Init(int writers, int readers) const {
#pragma unroll
    for (int stage = 0; stage < kMaxStages; ++stage) {
      ptx::InitBarrier(shared_ + 16 * stage, writers);
      ptx::InitBarrier(shared_ + 16 * stage + 8, readers);
    }
    ptx::PublishBarriers();
  }
  __device__ uint32_t full() const { return shared_ + 16 * stage_; }
  __device__ uint32_t free() const { return full() + 8; }
  __device__ uint32_t slabs() const { return shared_ + kSlabAlignment + stage_ * stage_bytes_; }
  __device__ uint32_t parity() const { return parity_; }
  __device__ void Advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  uint32_t shared_;
  int stages_;
  int stage_bytes_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// The offset in a slab of a row's 16-byte piece, under the copy engine's 128-byte swizzle.
__device__ inline uint32_t Swizzled(int row, int piece) {
  return row * kSlabRowBytes + (piece ^ (row & 7)) * 16;
}

}  // namespace warpline::kernels::mma

#endif  // WARPLINE_KERNELS_GEMM_MMA_RING_CUH_
