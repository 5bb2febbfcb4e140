#ifndef WARPLINE_KERNELS_TIMING_TIMER_H_
#define WARPLINE_KERNELS_TIMING_TIMER_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/owners.h"
#include "kernels/gemm/args.h"

namespace warpline::kernels {

// Queues one launch on the timer's stream.
using Contender = std::function<absl::Status(const GemmArgs& args)>;

// The floor for a product that memory bounds.
Contender ReadingB(cudaStream_t stream);

// A product of f16 operands, with the room for padding that a lane of the server gives it.
GemmArgs TimedShape(int64_t m, int64_t n, int64_t k, DType result);

enum class Method {
  kReplayed,  // Launches follow one another in a CUDA graph.
  kAlone,     // One launch between two events on an idle GPU, as a request has it.
};

// Times contenders alike, on f16 operands that are not in the cache. Owns the stream, the operands
// and the result, which take 3.25 GiB. Not thread-safe.
class Timer {
 public:
  // For the current device.
  static absl::StatusOr<Timer> Create();

  cudaStream_t stream() const { return stream_.get(); }

  // Whether the contender runs the shape, both directly and in a graph. This also loads its code.
  absl::Status Try(const Contender& contender, const GemmArgs& shape);

  // Microseconds for one launch of each contender: the mean of the middle half of `rounds` samples,
  // taken in shuffled turns. `rounds` is a multiple of 4, and the contenders have passed Try.
  absl::StatusOr<std::vector<double>> Time(const std::vector<Contender>& contenders,
                                           const GemmArgs& shape, Method method, int rounds);

 private:
  using Graph = std::unique_ptr<CUgraphExec_st, CudaDeleter<cudaGraphExecDestroy>>;

  Timer() = default;

  const void* NextOperand(int64_t rows, const GemmArgs& shape);
  absl::Status Launch(const Contender& contender, GemmArgs args);
  absl::StatusOr<Graph> Capture(const Contender& contender, const GemmArgs& shape, int launches);

  std::mt19937 random_{1};
  CudaStream stream_;
  CudaEvent start_;
  CudaEvent stop_;
  DeviceMemory operands_;
  int64_t cursor_ = 0;
  DeviceMemory result_;  // One for all launches, as in a lane.
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_TIMING_TIMER_H_
