// Hopper's products for a group: four neighbouring warps, all of which make each call. They give
// the bits of ptx::MultiplyAdd, half as fast again, and run while the warps do something else.
#ifndef WARPLINE_KERNELS_GEMM_MMA_GROUP_CUH_
#define WARPLINE_KERNELS_GEMM_MMA_GROUP_CUH_

#include <cstdint>

#include "warpline/dtype.h"

namespace warpline::kernels::group {

// They need code that is compiled for sm_90a.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kAvailable = true;
#else
inline constexpr bool kAvailable = false;
#endif

// Keeps the compiler from moving a use of these sums across this point.
template <int kCount>
__device__ inline void Pin(float4 (&sums)[kCount]) {
#pragma unroll
  for (float4& sum : sums) asm volatile("" : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w));
}

// Starts sums[64x128] += a[64x16] · b[128x16]ᵀ. Each warp has 16 of the rows, in 16 pieces. The
// operands are described as in StartTerms. Unless `kAdds`, the product replaces the sums.
template <DType kOperand, bool kAdds>
__device__ inline void StartProduct(float4* sums, uint64_t a, uint64_t b) {
#define WARPLINE_1(i) "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)
#define WARPLINE_4(i) WARPLINE_1(i), WARPLINE_1((i) + 1), WARPLINE_1((i) + 2), WARPLINE_1((i) + 3)
#define WARPLINE_MMA(type)                                                                 \
  asm volatile(                                                                            \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                         \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"            \
      "  %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"  \
      "  %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"  \
      "  %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}," \
      " %64, %65, %66, 1, 1, 0, 0;"                                                        \
      : WARPLINE_4(0), WARPLINE_4(4), WARPLINE_4(8), WARPLINE_4(12)                        \
      : "l"(a), "l"(b), "n"(kAdds ? 1 : 0)                                                 \
      : "memory")
  if constexpr (kOperand == DType::kF16) {
    WARPLINE_MMA("f16");
  } else {
    WARPLINE_MMA("bf16");
  }
#undef WARPLINE_MMA
#undef WARPLINE_4
#undef WARPLINE_1
}

// Starts adding the product of 64 rows at `a` and 8 × kCount rows at `b`, in shared memory. A row
// has 64 terms, under the 128-byte swizzle, of which this takes `kTerms` from the `first` on.
// `kFromZero` ignores what the sums held.
template <DType kOperand, bool kFromZero, int kTerms, int kCount>
__device__ inline void StartTerms(float4 (&sums)[kCount], uint32_t a, uint32_t b, int first) {
  // An operand's description counts in 16 bytes. It has the address, the step to the next 8 rows,
  // and the kind of swizzle.
  constexpr uint64_t kLayout = uint64_t{1024 / 16} << 32 | uint64_t{1} << 62;
  const auto describe = [](uint32_t address) { return kLayout | (address & 0x3ffff) / 16; };
  Pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int piece = 0; piece < kTerms / 8; piece += 2) {
#pragma unroll
    for (int j = 0; j < kCount; j += 16) {
      const uint64_t left = describe(a) + first / 8 + piece;
      const uint64_t right = describe(b) + j * 1024 / 16 + first / 8 + piece;
      if (kFromZero && piece == 0) {
        StartProduct<kOperand, false>(sums + j, left, right);
      } else {
        StartProduct<kOperand, true>(sums + j, left, right);
      }
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest `kPending` calls of StartTerms.
template <int kPending, int kCount>
__device__ inline void WaitForTerms(float4 (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  Pin(sums);
}

// On Hopper, these two move registers between the groups of a block. `kCount` is for each thread.
template <int kCount>
__device__ inline void KeepOnlyRegisters() {
  if constexpr (kAvailable) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void TakeRegisters() {
  if constexpr (kAvailable) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// With these, groups 0 and 1 of a block take turns. Every wait needs one pass from the other group.
__device__ inline void WaitForTurn(int group) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
}

__device__ inline void PassTurn(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
}

}  // namespace warpline::kernels::group

#endif  // WARPLINE_KERNELS_GEMM_MMA_GROUP_CUH_
