// The small kernels that the planner puts around a GEMM on trial.
#ifndef WARPLINE_KERNELS_GEMM_PLAN_TRIAL_KERNELS_H_
#define WARPLINE_KERNELS_GEMM_PLAN_TRIAL_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "warpline/dtype.h"

namespace warpline::kernels {

// Fills `count` elements (under 2^31) with random rows of `k`. Even rows read the same backwards
// and odd rows change sign, so the product of an even and an odd row is nothing but rounding error.
// That shows the order of summation even in a result of eight bits. Every eighth row is subnormal,
// to show flushing and the sign of a zero.
cudaError_t LaunchFillTrialRows(void* rows, DType dtype, int64_t count, int64_t k,
                                cudaStream_t stream);

// Adds a hash of `count` words and their positions to `*digest`.
cudaError_t LaunchDigest(const void* words, int64_t count, uint64_t* digest, cudaStream_t stream);

// Occupies the stream, so that what is queued meanwhile is timed without the host's share.
cudaError_t LaunchPause(int microseconds, cudaStream_t stream);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_PLAN_TRIAL_KERNELS_H_
