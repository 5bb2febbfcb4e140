// Times the planned GEMM against cublasGemmEx and against reading B once. Prints Markdown.
#include <cublas_v2.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/cuda/owners.h"
#include "kernels/gemm/arithmetic.h"
#include "kernels/gemm/cuda.h"
#include "kernels/gemm/plan/trial_kernels.h"
#include "tensor/half.h"
#include "tests/bench/read_once.h"

namespace warpline::bench {
namespace {

using kernels::GemmArgs;
using Graph = std::unique_ptr<CUgraphExec_st, kernels::CudaDeleter<cudaGraphExecDestroy>>;

constexpr int64_t kPoolBytes = int64_t{3} << 30;
constexpr int64_t kResultBytes = int64_t{256} << 20;

struct Workload {
  int64_t n;
  int64_t k;
  DType result;
  std::vector<int64_t> rows;
};

// FlashInfer-Bench's values of M.
std::vector<Workload> CoreJobs() {
  std::vector<int64_t> square = {1, 2, 4, 7, 8, 15, 16, 24, 32, 35, 40, 48, 56, 64, 70, 72};
  for (int64_t m = 80; m <= 256; m += 8) square.push_back(m);
  square.insert(square.end(), {972, 2053, 2379, 8192});
  return {{4096, 4096, DType::kF16, square},
          {5120, 2048, DType::kF16, {1,   2,    4,     5,     6,     8,     16,   17,  25,
                                     32,  34,   63,    64,    93,    128,   172,  289, 492,
                                     952, 8828, 11006, 12251, 12853, 14915, 16294}}};
}

void Check(int error) {
  if (error == 0) return;
  std::fprintf(stderr, "a CUDA or cuBLAS call failed with code %d\n", error);
  std::exit(1);
}

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::exit(1);
}

// Hands out device memory in a circle, so that nothing is in the cache when it is used again.
class Pool {
 public:
  explicit Pool(cudaStream_t stream) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::vector<uint16_t> values(4 << 20);
    for (uint16_t& value : values) value = FloatToF16(normal(random));
    for (int64_t offset = 0; offset < kPoolBytes; offset += std::ssize(values) * 2) {
      const void* from = offset == 0 ? static_cast<void*>(values.data()) : memory_.get();
      Check(cudaMemcpyAsync(memory_.get() + offset, from, values.size() * 2, cudaMemcpyDefault,
                            stream));
    }
    Check(cudaStreamSynchronize(stream));
  }

  void* Next(int64_t bytes) {
    if (cursor_ + bytes > kPoolBytes) cursor_ = 0;
    return memory_.get() + std::exchange(cursor_, cursor_ + kernels::RoundUp(bytes, 1 << 16));
  }

 private:
  kernels::DeviceMemory memory_ = kernels::AllocateDevice(kPoolBytes).value();
  int64_t cursor_ = 0;
};

class Bench {
 public:
  Bench() {
    cublasHandle_t handle = nullptr;
    Check(cublasCreate(&handle));
    cublas_.reset(handle);
    Check(cublasSetStream(handle, stream_.get()));
    Check(cublasSetWorkspace(handle, workspace_.get(), kernels::CudaGemm::kWorkspaceBytes));
  }

  // Prints a table, and adds each row's speed-ups to `replayed` and `alone`.
  void Report(const Workload& work, std::vector<double>& replayed, std::vector<double>& alone) {
    std::printf("\nN = %ld, K = %ld, %s result; µs\n\n", work.n, work.k, DTypeName(work.result));
    std::puts(
        "| M | Runs on | Warpline | cuBLAS | Speed-up | Read B | Over that | Warpline alone "
        "| cuBLAS alone | Speed-up |\n|---|---|---|---|---|---|---|---|---|---|");
    for (const int64_t m : work.rows) {
      const GemmArgs shape{.result = work.result,
                           .m = m,
                           .n = work.n,
                           .k = work.k,
                           .c_stride = kernels::RoundUp(work.n, 64),
                           .row_capacity = kernels::RoundUp(m, 128)};
      const bool own = gemm_->Plan(shape).value() == kernels::GemmEngine::kOwnKernel;
      const auto [ours, theirs, read] = TimeReplayed(shape);
      const auto [ours_alone, theirs_alone, read_alone] = TimeAlone(shape);
      std::printf("| %ld | %s | %.2f | %.2f | %.3f | %.2f | %.2f | %.2f | %.2f | %.3f |\n", m,
                  own ? "ours" : "cuBLASLt", ours, theirs, replayed.emplace_back(theirs / ours),
                  read, ours / read, ours_alone, theirs_alone,
                  alone.emplace_back(theirs_alone / ours_alone));
    }
  }

 private:
  enum Side { kOurs, kCublas, kRead, kSides };
  using Times = std::array<double, kSides>;

  void Launch(int side, GemmArgs args) {
    args.a = operands_.Next(args.row_capacity * args.k * 2);
    args.b = operands_.Next(args.n * args.k * 2);
    args.c = result_.get();
    if (side == kOurs) return Check(gemm_->Run(args, workspace_.get(), stream_.get()));
    if (side == kRead) {
      return Check(ReadOnce(args.b, args.n * args.k * 2, /*loads=*/8, args.c, stream_.get()));
    }
    constexpr float kAlpha = 1;
    constexpr float kBeta = 0;
    Check(cublasGemmEx(cublas_.get(), CUBLAS_OP_T, CUBLAS_OP_N, args.n, args.m, args.k, &kAlpha,
                       args.b, CUDA_R_16F, args.k, args.a, CUDA_R_16F, args.k, &kBeta, args.c,
                       args.result == DType::kF32 ? CUDA_R_32F : CUDA_R_16F, args.c_stride,
                       CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

  // The time of what `queue` puts on the stream for each side: the mean of the middle half of its
  // samples, taken in shuffled turns. A pause lets the host finish queueing before the clock
  // starts.
  Times Interleave(int rounds, const std::function<void(int side)>& queue) {
    std::array<std::vector<float>, kSides> samples;
    std::array<int, kSides> order = {kOurs, kCublas, kRead};
    for (int turn = 0; turn < rounds * kSides; ++turn) {
      if (turn % kSides == 0) std::ranges::shuffle(order, random_);
      const int side = order[turn % kSides];
      Check(kernels::LaunchPause(100, stream_.get()));
      Check(cudaEventRecord(start_.get(), stream_.get()));
      queue(side);
      Check(cudaEventRecord(stop_.get(), stream_.get()));
      Check(cudaEventSynchronize(stop_.get()));
      Check(cudaEventElapsedTime(&samples[side].emplace_back(), start_.get(), stop_.get()));
    }
    Times times{};
    for (int side = 0; side < kSides; ++side) {
      std::ranges::sort(samples[side]);
      const auto middle = samples[side].begin() + rounds / 4;
      times[side] = 1000 * std::reduce(middle, middle + rounds / 2, 0.0) / (rounds / 2.0);
    }
    return times;
  }

  // Launches follow one another in a graph.
  Times TimeReplayed(const GemmArgs& shape) {
    const int launches = shape.m > 1024 || shape.n > 65536 ? 4 : 32;
    std::array<Graph, kSides> graphs;
    for (int side = 0; side < kSides; ++side) {
      cudaGraph_t graph = nullptr;
      cudaGraphExec_t executable = nullptr;
      Launch(side, shape);
      Check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal));
      for (int i = 0; i < launches; ++i) Launch(side, shape);
      Check(cudaStreamEndCapture(stream_.get(), &graph));
      Check(cudaGraphInstantiate(&executable, graph));
      Check(cudaGraphDestroy(graph));
      graphs[side].reset(executable);
    }
    Times times = Interleave(
        20, [&](int side) { Check(cudaGraphLaunch(graphs[side].get(), stream_.get())); });
    for (double& time : times) time /= launches;
    return times;
  }

  // One launch between two events on an idle GPU, as a request has it.
  Times TimeAlone(const GemmArgs& shape) {
    return Interleave(100, [&](int side) { Launch(side, shape); });
  }

  std::mt19937 random_{1};
  kernels::CudaStream stream_ = kernels::CreateStream().value();
  kernels::CudaEvent start_ = kernels::CreateEvent().value();
  kernels::CudaEvent stop_ = kernels::CreateEvent().value();
  kernels::DeviceMemory workspace_ =
      kernels::AllocateDevice(kernels::CudaGemm::kWorkspaceBytes).value();
  Pool operands_{stream_.get()};
  kernels::DeviceMemory result_ = kernels::AllocateDevice(kResultBytes).value();  // As in a lane.
  std::unique_ptr<kernels::CudaGemm> gemm_ = kernels::CudaGemm::Create({}).value();
  std::unique_ptr<cublasContext, kernels::CudaDeleter<cublasDestroy>> cublas_;
};

void Summarise(const char* name, const std::vector<double>& ratios) {
  double logs = 0;
  for (const double ratio : ratios) logs += std::log(ratio);
  std::printf("%s, over %zu values of M: geometric mean %.3f, least %.3f\n", name, ratios.size(),
              std::exp(logs / ratios.size()), std::ranges::min(ratios));
}

void Run() {
  cudaDeviceProp device{};
  Check(cudaGetDeviceProperties(&device, 0));
  std::printf("%s\n", device.name);
  Bench bench;
  std::vector<double> replayed;
  std::vector<double> alone;
  for (const Workload& work : CoreJobs()) bench.Report(work, replayed, alone);
  std::puts("");
  Summarise("Replayed", replayed);
  Summarise("Alone", alone);
  bench.Report({128256, 4096, DType::kF32, {1, 8, 16, 32, 64, 128, 256}}, replayed, alone);
  bench.Report({50257, 768, DType::kF32, {1, 16, 64, 256}}, replayed, alone);
}

}  // namespace
}  // namespace warpline::bench

int main() { warpline::bench::Run(); }
