#ifndef WARPLINE_TESTS_BENCH_GEMM_READ_ONCE_H_
#define WARPLINE_TESTS_BENCH_GEMM_READ_ONCE_H_

#include <cuda_runtime_api.h>

#include <cstdint>

namespace warpline::bench {

// Reads `bytes`, a multiple of 16, and does nothing else. It may write a word to `sink`.
cudaError_t LaunchReadOnce(const void* data, int64_t bytes, void* sink, cudaStream_t stream);

}  // namespace warpline::bench

#endif  // WARPLINE_TESTS_BENCH_GEMM_READ_ONCE_H_
