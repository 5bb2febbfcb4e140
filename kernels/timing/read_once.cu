#include "kernels/timing/read_once.h"

namespace {

constexpr int kThreads = 256;

template <int kLoads>
__global__ void ReadKernel(const uint4* input, int64_t count, uint32_t* sink) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kLoads + threadIdx.x;
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const uint4 words = __ldg(input + min(first + i * kThreads, count - 1));
    bits ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  // Almost never true, but the compiler must keep the loads.
  if (bits == 0x9e3779b9) *sink = bits;
}

}  // namespace

cudaError_t ReadOnce(const void* input, int64_t bytes, int loads, void* sink, cudaStream_t stream) {
  const int64_t count = bytes / sizeof(uint4);
  const int64_t blocks = (count - 1) / (kThreads * loads) + 1;
  (loads == 2 ? ReadKernel<2> : ReadKernel<8>)<<<blocks, kThreads, 0, stream>>>(
      static_cast<const uint4*>(input), count, static_cast<uint32_t*>(sink));
  return cudaGetLastError();
}
