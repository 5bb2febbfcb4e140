#include "tests/bench/gemm/read_once.h"

namespace warpline::bench {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 8;

__global__ void ReadOnce(const uint4* __restrict__ data, int64_t count, uint32_t* sink) {
  uint32_t mixed = 0;
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const int64_t i = (int64_t{blockIdx.x} * kLoads + load) * kThreads + threadIdx.x;
    const uint4 words = data[min(i, count - 1)];
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (mixed == 0x9e3779b9) *sink = mixed;  // Keeps the loads.
}

}  // namespace

cudaError_t LaunchReadOnce(const void* data, int64_t bytes, void* sink, cudaStream_t stream) {
  const int64_t count = bytes / sizeof(uint4);
  ReadOnce<<<(count - 1) / (kThreads * kLoads) + 1, kThreads, 0, stream>>>(
      static_cast<const uint4*>(data), count, static_cast<uint32_t*>(sink));
  return cudaGetLastError();
}

}  // namespace warpline::bench
