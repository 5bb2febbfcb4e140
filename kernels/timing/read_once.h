// The floor for a kernel that memory bounds: one that reads its input and does nothing with it.
#ifndef WARPLINE_KERNELS_TIMING_READ_ONCE_H_
#define WARPLINE_KERNELS_TIMING_READ_ONCE_H_

#include <cuda_runtime_api.h>

#include <cstdint>

// `bytes` is a multiple of 16. `loads` is 2 or 8 for each thread; 2 is quicker for a few megabytes.
// It may write a word to `sink`.
extern "C" cudaError_t ReadOnce(const void* input, int64_t bytes, int loads, void* sink,
                                cudaStream_t stream);

#endif  // WARPLINE_KERNELS_TIMING_READ_ONCE_H_
