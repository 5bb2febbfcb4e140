#include "kernels/gemm/plan/trial_kernels.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace warpline::kernels {
namespace {

constexpr int kBlocks = 1024;
constexpr int kThreads = 256;

// SplitMix64's finaliser.
__device__ uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

__global__ void FillTrialRows(uint16_t* rows, DType dtype, uint32_t count, uint32_t k) {
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    const uint32_t row = i / k;
    const uint32_t column = i % k;
    const uint32_t mirrored = min(column, k - 1 - column);
    const float uniform = static_cast<int32_t>(Mix(row * k + mirrored + 1)) * 0x1p-30F;
    // Cubing spreads the exponents, without which short sums would be exact.
    float value = uniform * uniform * uniform;
    if (row % 2 == 1 && column != mirrored) value = -value;
    if (row % 8 == 6) value *= dtype == DType::kF16 ? 0x1p-18F : 0x1p-130F;
    rows[i] = dtype == DType::kF16 ? __half_as_ushort(__float2half_rn(value))
                                   : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
}

__global__ void Digest(const uint32_t* words, int64_t count, uint64_t* digest) {
  uint64_t sum = 0;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    sum += Mix(static_cast<uint64_t>(i) << 32 | words[i]);
  }
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(reinterpret_cast<unsigned long long*>(digest), sum);
}

__device__ uint64_t Nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void Pause(uint64_t nanoseconds) {
  const uint64_t start = Nanoseconds();
  while (Nanoseconds() - start < nanoseconds) __nanosleep(1000);
}

}  // namespace

cudaError_t LaunchFillTrialRows(void* rows, DType dtype, int64_t count, int64_t k,
                                cudaStream_t stream) {
  FillTrialRows<<<kBlocks, kThreads, 0, stream>>>(static_cast<uint16_t*>(rows), dtype, count, k);
  return cudaGetLastError();
}

cudaError_t LaunchDigest(const void* words, int64_t count, uint64_t* digest, cudaStream_t stream) {
  Digest<<<kBlocks, kThreads, 0, stream>>>(static_cast<const uint32_t*>(words), count, digest);
  return cudaGetLastError();
}

cudaError_t LaunchPause(int microseconds, cudaStream_t stream) {
  Pause<<<1, 1, 0, stream>>>(uint64_t{1000} * microseconds);
  return cudaGetLastError();
}

}  // namespace warpline::kernels
