// The instructions that the screen needs beyond the GEMM's. Integer addresses are offsets in shared
// memory.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_PTX_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_PTX_CUH_

#include <cstdint>

#include "kernels/gemm/mma/group.cuh"
#include "kernels/gemm/mma/ptx.cuh"

namespace warpline::kernels::ptx {

// Tells the compiler that all lanes have the same value.
__device__ inline int Uniform(int value) { return __shfl_sync(~0U, value, 0); }

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Where a launch allows it, a kernel starts once the one before it has called the first of these.
// The second waits until that one has ended. Before compute capability 9.0, kernels never overlap.
__device__ inline void LetNextKernelStart() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ inline void WaitForLastKernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// For copies of bytes that are read once. They are the first to leave L2, so the others stay.
// Only the copy engine may be given it. For a thread's own cp.async with a policy, ptxas 13.0 can
// write an illegal instruction, depending on how the code around it uses registers.
__device__ inline uint64_t ReadOncePolicy() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Has the copy engine copy a multiple of 16 bytes. They count towards `barrier`.
__device__ inline void CopyBytes(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

__device__ inline void CopyBytes(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier,
                                 uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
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

// ---- For a warp group: four neighbouring warps, all of which make the call ----

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Keeps the compiler from moving a register's use across the calls below.
__device__ inline void Pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void Pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// Comes between writing registers and StartGroupProduct's reading them.
__device__ inline void FenceRegisters() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Starts what MultiplyAddBytes would do, in each warp, for eight sums. The right operands are in
// shared memory, `kStride` bytes apart from `b` on. Each is two of ldmatrix's matrices in a row.
template <int kStride>
__device__ inline void StartGroupProduct(int4* sums, uint4 a, uint32_t b) {
  const uint64_t descriptor =
      (b & 0x3ffff) / 16 | uint64_t{128 / 16} << 16 | uint64_t{kStride / 16} << 32;
#define WARPLINE_SUM(i) "+r"(sums[i].x), "+r"(sums[i].y), "+r"(sums[i].z), "+r"(sums[i].w)
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18,"
      "  %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      " {%32, %33, %34, %35}, %36, 1;"
      : WARPLINE_SUM(0), WARPLINE_SUM(1), WARPLINE_SUM(2), WARPLINE_SUM(3), WARPLINE_SUM(4),
        WARPLINE_SUM(5), WARPLINE_SUM(6), WARPLINE_SUM(7)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor));
#undef WARPLINE_SUM
}

__device__ inline void WaitForGroupProducts() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
#endif

}  // namespace warpline::kernels::ptx

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_PTX_CUH_
