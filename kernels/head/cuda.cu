#include "kernels/head/cuda.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/status.h"

namespace warpline::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kEach = 8;
constexpr int kSpan = kThreads * kEach;

// A block takes kSpan columns of one row.
template <typename Result>
__global__ __launch_bounds__(kThreads) void WriteLogits(const LogitsArgs args, uint32_t spans) {
  const int64_t row = blockIdx.x / spans;
  const int64_t first = int64_t{blockIdx.x % spans} * kSpan + threadIdx.x;
  const float* sums = args.sums + row * args.sums_stride + first;
  Result* logits = static_cast<Result*>(args.logits) + row * args.logits_stride + first;
  const int left = min(args.columns - first, int64_t{kSpan});
  // The logits may replace the sums, so the compiler would not move a load before a store itself.
  float values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = i * kThreads < left ? sums[i * kThreads] : 1;
  if (args.head.bias != nullptr) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i * kThreads < left) values[i] += __ldg(args.head.bias + first + i * kThreads);
    }
  }
  ScaleAndCap(args.head).Apply(values);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i * kThreads < left) logits[i * kThreads] = static_cast<Result>(values[i]);
  }
}

auto KernelFor(DType result) {
  if (result == DType::kF32) return WriteLogits<float>;
  return result == DType::kF16 ? WriteLogits<__half> : WriteLogits<__nv_bfloat16>;
}

}  // namespace

absl::Status LoadLogitsKernels() {
  for (const DType result : {DType::kF32, DType::kF16, DType::kBF16}) {
    cudaFuncAttributes attributes;
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaFuncGetAttributes(&attributes, KernelFor(result)));
  }
  return absl::OkStatus();
}

absl::Status LaunchLogits(const LogitsArgs& args, cudaStream_t stream) {
  if (args.rows == 0 || args.columns == 0) return absl::OkStatus();
  const auto spans = static_cast<uint32_t>((args.columns + kSpan - 1) / kSpan);
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(args.rows * spans), .blockDim = dim3(kThreads), .stream = stream};
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaLaunchKernelEx(&config, KernelFor(args.result), args, spans));
  return absl::OkStatus();
}

}  // namespace warpline::kernels
