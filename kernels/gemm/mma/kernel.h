#ifndef WARPLINE_KERNELS_GEMM_MMA_KERNEL_H_
#define WARPLINE_KERNELS_GEMM_MMA_KERNEL_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <climits>
#include <cstdint>

#include "kernels/gemm/args.h"
#include "kernels/gemm/arithmetic.h"
#include "kernels/gemm/mma/tiling.h"

namespace warpline::kernels {

// Both ways of copying need rows that start on multiples of 16 bytes.
constexpr int64_t AlignedStride(int64_t k) { return RoundUp(k, 8); }

// An operand as the copy engine sees it: boxes of one slab, in the 128-byte swizzle.
struct OperandMap {
  CUtensorMap map;
  int box_rows;  // The tile's rows, or the operand's if it has fewer.
};

// How to launch a product.
struct MmaLaunch {
  Variant variant;
  Tiling tiling;
  DeviceLimits limits;
  OperandMap a;  // These two are needed only with a copy engine.
  OperandMap b;
  // The rest is for a conditional launch, which depends on what the kernel before it found.
  const uint32_t* only_if = nullptr;  // In device memory. If it is 0, the kernel does nothing.
  // Starting a block only to have it return takes time, so fewer blocks take several tiles each.
  int blocks_across = INT_MAX;
};

// Fills in what the code for the current device can use.
cudaError_t DescribeMmaKernels(DeviceLimits& limits);

// Loads the kernels on the current device, so that no launch has to.
cudaError_t LoadMmaKernels(const DeviceLimits& limits);

// `args` has no empty dimension. Rows of its `a` and `b` are AlignedStride(k) apart, and its `c`
// may start at any element.
cudaError_t LaunchMmaKernel(const GemmArgs& args, const MmaLaunch& launch, cudaStream_t stream);

// Copies dense rows of `k` elements to rows AlignedStride(k) apart. `to` is 16-byte aligned.
cudaError_t LaunchAlignRows(const uint16_t* from, int rows, int k, uint16_t* to,
                            cudaStream_t stream);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_MMA_KERNEL_H_
