#ifndef WARPLINE_TESTS_BENCH_GEMM_TIMER_H_
#define WARPLINE_TESTS_BENCH_GEMM_TIMER_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/owners.h"
#include "kernels/gemm/args.h"

namespace warpline::bench {

// Queues one launch on the timer's stream.
using Contender = std::function<absl::Status(const kernels::GemmArgs& args)>;

enum class Method {
  kReplayed,  // Launches follow one another in a CUDA graph.
  kAlone,     // One launch between two events on an idle GPU, as a request has it.
};

// Times contenders alike, on operands that are not in the cache. Owns the stream, the operands and
// the result. Not thread-safe.
class Timer {
 public:
  // For the current device.
  static absl::StatusOr<Timer> Create();

  cudaStream_t stream() const { return stream_.get(); }

  // Whether the contender runs the shape, both directly and in a graph. This also loads its code.
  absl::Status Try(const Contender& contender, const kernels::GemmArgs& shape);

  // Microseconds for one launch of each contender: the mean of the middle half of `rounds` samples,
  // taken in shuffled turns. `rounds` is a multiple of 4, and the contenders have passed Try.
  absl::StatusOr<std::vector<double>> Time(const std::vector<Contender>& contenders,
                                           const kernels::GemmArgs& shape, Method method,
                                           int rounds);

 private:
  using Graph = std::unique_ptr<CUgraphExec_st, kernels::CudaDeleter<cudaGraphExecDestroy>>;

  Timer() = default;

  const void* NextOperand(int64_t rows, const kernels::GemmArgs& shape);
  absl::Status Launch(const Contender& contender, kernels::GemmArgs args);
  absl::StatusOr<Graph> Capture(const Contender& contender, const kernels::GemmArgs& shape,
                                int launches);

  std::mt19937 random_{1};
  kernels::CudaStream stream_;
  kernels::CudaEvent start_;
  kernels::CudaEvent stop_;
  kernels::DeviceMemory operands_;
  int64_t cursor_ = 0;
  kernels::DeviceMemory result_;  // One for all launches, as in a lane.
};

}  // namespace warpline::bench

#endif  // WARPLINE_TESTS_BENCH_GEMM_TIMER_H_
