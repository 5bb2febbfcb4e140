// The instructions that the screen needs beyond the GEMM's. Integer addresses are offsets in shared
// memory.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_PTX_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_PTX_CUH_

#include <cstdint>

#include "kernels/gemm/mma/ptx.cuh"

namespace warpline::kernels::ptx {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Has the copy engine copy a multiple of 16 bytes. They count towards `barrier`.
__device__ inline void CopyBytes(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// The same for bytes that are read once. They are the first to leave L2, so the others stay.
__device__ inline void CopyBytesOnce(uint32_t to, const void* from, uint32_t bytes,
                                     uint32_t barrier) {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Starts copying 16 bytes, or writing 16 zeros if `wanted` is false.
__device__ inline void CopyPiece(uint32_t to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

__device__ inline void CopyWord(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Makes a group of this thread's CopyPiece and CopyWord calls since the last group.
__device__ inline void CommitPieces() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `kPending` groups.
template <int kPending>
__device__ inline void WaitForPieces() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// sum[16x8] += a[16x32] · b[8x32]ᵀ, in signed bytes and without rounding.
__device__ inline void MultiplyAddBytes(int4& sum, uint4 a, uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sum.x), "+r"(sum.y), "+r"(sum.z), "+r"(sum.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

}  // namespace warpline::kernels::ptx

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_PTX_CUH_
