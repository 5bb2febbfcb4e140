// The instructions that the kernel needs, for compute capability 8.0 and up. Integer addresses are
// offsets in shared memory.
#ifndef WARPLINE_KERNELS_GEMM_MMA_PTX_CUH_
#define WARPLINE_KERNELS_GEMM_MMA_PTX_CUH_

#include <cuda.h>

#include <cstdint>

#include "warpline/dtype.h"

namespace warpline::kernels::ptx {

// The copy engine (NVIDIA's TMA) came with compute capability 9.0. ArriveExpecting, PrefetchMap and
// CopyBox need it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kHasCopyEngine = false;
#else
inline constexpr bool kHasCopyEngine = true;
#endif

__device__ inline void InitBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's InitBarrier calls visible to the copy engine.
__device__ inline void PublishBarriers() {
  if constexpr (kHasCopyEngine) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Keeps the copy engine from overwriting shared memory that this thread's loads have yet to read.
__device__ inline void FenceLoads() {
  if constexpr (kHasCopyEngine) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void Arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void ArriveExpecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the barrier's phase of this parity.
__device__ inline void Wait(uint32_t barrier, uint32_t parity) {
  uint32_t done = 0;
#define WARPLINE_POLL(instruction)                     \
  asm volatile("{ .reg .pred p; mbarrier." instruction \
               ".parity.shared::cta.b64 p, [%1], %2;"  \
               "  selp.u32 %0, 1, 0, p; }"             \
               : "=r"(done)                            \
               : "r"(barrier), "r"(parity)             \
               : "memory")
  do {
    if constexpr (kHasCopyEngine) {
      WARPLINE_POLL("try_wait");
    } else {
      // This one returns at once, and polling without a rest would slow the other warps.
      WARPLINE_POLL("test_wait");
      if (done == 0) __nanosleep(20);
    }
  } while (done == 0);
#undef WARPLINE_POLL
}

// True in one thread of a converged warp.
__device__ inline bool Elect() {
  uint32_t elected = 0;
  if constexpr (kHasCopyEngine) {
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
  } else {
    uint32_t lane = 0;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    elected = lane == 0 ? 1 : 0;
  }
  return elected != 0;
}

__device__ inline void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void PrefetchLine(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global) : "memory");
}

// Starts copying the box whose corner is at `row` and `k`. Its bytes count towards `barrier`.
__device__ inline void CopyBox(uint32_t to, const CUtensorMap& map, int row, int k,
                               uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(k), "r"(row), "r"(barrier)
      : "memory");
}

// Starts copying 16 bytes, or writing 16 zeros if `wanted` is false.
__device__ inline void CopyPiece(uint32_t to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// Arrives at `barrier` once this thread's CopyPiece calls so far are done. It does not wait.
__device__ inline void ArriveAfterPieces(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// A thread may not end while its copies are under way.
__device__ inline void WaitForAllPieces() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8x8 matrices; each lane names one of their rows.
__device__ inline uint4 LoadMatrices(uint32_t row) {
  uint4 parts;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(parts.x), "=r"(parts.y), "=r"(parts.z), "=r"(parts.w)
               : "r"(row)
               : "memory");
  return parts;
}

// sum[16x8] += a[16x16] · b[8x16]ᵀ
template <DType kOperand>
__device__ inline void MultiplyAdd(float4& sum, uint4 a, uint32_t b_low, uint32_t b_high) {
#define WARPLINE_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)                   \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))
  if constexpr (kOperand == DType::kF16) {
    WARPLINE_MMA("f16");
  } else {
    WARPLINE_MMA("bf16");
  }
#undef WARPLINE_MMA
}

// The low or the high one of the two elements in `pair`.
template <DType kOperand>
__device__ inline double Widen(uint32_t pair, bool high) {
  if (kOperand == DType::kBF16) return __uint_as_float(high ? pair & 0xffff0000 : pair << 16);
  double wide;
  asm("cvt.f64.f16 %0, %1;" : "=d"(wide) : "h"(static_cast<uint16_t>(high ? pair >> 16 : pair)));
  return wide;
}

// The same product in f64, from the same registers. Each instruction takes one of a lane's four
// values of K, which are the same four in A as in B.
template <DType kOperand>
__device__ inline void MultiplyAdd(double4_16a& sum, uint4 a, uint32_t b_low, uint32_t b_high) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const bool high = i % 2 != 0;
    const double upper = Widen<kOperand>(i < 2 ? a.x : a.z, high);
    const double lower = Widen<kOperand>(i < 2 ? a.y : a.w, high);
    const double right = Widen<kOperand>(i < 2 ? b_low : b_high, high);
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
#else
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%4}, {%6}, {%0, %1};"
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2, %3}, {%5}, {%6}, {%2, %3};"
#endif
        : "+d"(sum.x), "+d"(sum.y), "+d"(sum.z), "+d"(sum.w)
        : "d"(upper), "d"(lower), "d"(right));
  }
}

}  // namespace warpline::kernels::ptx

#endif  // WARPLINE_KERNELS_GEMM_MMA_PTX_CUH_
