#include "kernels/timing/timer.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kernels/cuda/status.h"
#include "kernels/gemm/arithmetic.h"
#include "kernels/gemm/cuda.h"
#include "kernels/gemm/plan/trial_kernels.h"
#include "kernels/timing/read_once.h"
#include "tensor/half.h"

namespace warpline::kernels {
namespace {

constexpr int64_t kOperandBytes = int64_t{3} << 30;
constexpr int64_t kResultBytes = int64_t{256} << 20;
// Long enough for the host to finish queueing before the clock starts.
constexpr int kPauseMicroseconds = 100;

double MeanOfMiddleHalf(std::vector<float> samples) {
  std::ranges::sort(samples);
  const int quarter = samples.size() / 4;
  return std::reduce(samples.begin() + quarter, samples.end() - quarter, 0.0) / (2 * quarter);
}

}  // namespace

Contender ReadingB(cudaStream_t stream) {
  return [stream](const GemmArgs& args) {
    const int64_t bytes = args.n * args.k * 2;
    return CudaStatus(ReadOnce(args.b, bytes, /*loads=*/bytes < 8 << 20 ? 2 : 8, args.c, stream),
                      "ReadOnce");
  };
}

GemmArgs TimedShape(int64_t m, int64_t n, int64_t k, DType result) {
  return {.result = result,
          .m = m,
          .n = n,
          .k = k,
          .c_stride = RoundUp(n, 64),
          .row_capacity = RoundUp(m, 128)};
}

absl::StatusOr<Timer> Timer::Create() {
  Timer timer;
  WARPLINE_ASSIGN_OR_RETURN(timer.stream_, CreateStream());
  WARPLINE_ASSIGN_OR_RETURN(timer.start_, CreateEvent());
  WARPLINE_ASSIGN_OR_RETURN(timer.stop_, CreateEvent());
  WARPLINE_ASSIGN_OR_RETURN(timer.operands_, AllocateDevice(kOperandBytes + CudaGemm::kSlackBytes));
  WARPLINE_ASSIGN_OR_RETURN(timer.result_, AllocateDevice(kResultBytes));

  std::normal_distribution<float> normal;
  std::vector<uint16_t> values(4 << 20);
  for (uint16_t& value : values) value = FloatToF16(normal(timer.random_));
  for (int64_t offset = 0; offset < kOperandBytes; offset += std::ssize(values) * 2) {
    const void* from = offset == 0 ? static_cast<void*>(values.data()) : timer.operands_.get();
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(timer.operands_.get() + offset, from,
                                                  values.size() * 2, cudaMemcpyDefault,
                                                  timer.stream()));
  }
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(timer.stream()));
  return timer;
}

// Operands are handed out in a circle, so that nothing is in the cache when it is used again.
const void* Timer::NextOperand(int64_t rows, const GemmArgs& shape) {
  const int64_t bytes = rows * shape.k * 2;
  if (cursor_ + bytes > kOperandBytes) cursor_ = 0;
  return operands_.get() + std::exchange(cursor_, cursor_ + RoundUp(bytes, 1 << 16));
}

absl::Status Timer::Launch(const Contender& contender, GemmArgs args) {
  args.a = NextOperand(args.row_capacity, args);
  args.b = NextOperand(args.n, args);
  args.c = result_.get();
  return contender(args);
}

absl::StatusOr<Timer::Graph> Timer::Capture(const Contender& contender, const GemmArgs& shape,
                                            int launches) {
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal));
  absl::Status status;
  for (int i = 0; i < launches && status.ok(); ++i) status = Launch(contender, shape);
  // The capture must end even after a failure, or the stream would be lost to later shapes.
  cudaGraph_t graph = nullptr;
  status.Update(CudaStatus(cudaStreamEndCapture(stream(), &graph), "ending a capture"));
  const std::unique_ptr<CUgraph_st, CudaDeleter<cudaGraphDestroy>> owner(graph);
  WARPLINE_RETURN_IF_ERROR(status);
  cudaGraphExec_t executable = nullptr;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaGraphInstantiate(&executable, graph));
  return Graph(executable);
}

absl::Status Timer::Try(const Contender& contender, const GemmArgs& shape) {
  WARPLINE_RETURN_IF_ERROR(Launch(contender, shape));
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(stream()));
  return Capture(contender, shape, 1).status();
}

absl::StatusOr<std::vector<double>> Timer::Time(const std::vector<Contender>& contenders,
                                                const GemmArgs& shape, Method method, int rounds) {
  int launches = 1;
  std::vector<Graph> graphs;
  if (method == Method::kReplayed) {
    launches = shape.m > 1024 || shape.n * shape.k > 1 << 27 ? 4 : 32;
    for (const Contender& contender : contenders) {
      WARPLINE_ASSIGN_OR_RETURN(Graph graph, Capture(contender, shape, launches));
      graphs.push_back(std::move(graph));
    }
  }

  std::vector<std::vector<float>> milliseconds(contenders.size());
  std::vector<size_t> order(contenders.size());
  std::iota(order.begin(), order.end(), 0);
  for (int round = 0; round < rounds; ++round) {
    std::ranges::shuffle(order, random_);
    for (const size_t i : order) {
      WARPLINE_RETURN_IF_CUDA_ERROR(LaunchPause(kPauseMicroseconds, stream()));
      WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventRecord(start_.get(), stream()));
      if (method == Method::kReplayed) {
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaGraphLaunch(graphs[i].get(), stream()));
      } else {
        WARPLINE_RETURN_IF_ERROR(Launch(contenders[i], shape));
      }
      WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventRecord(stop_.get(), stream()));
      WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventSynchronize(stop_.get()));
      WARPLINE_RETURN_IF_CUDA_ERROR(
          cudaEventElapsedTime(&milliseconds[i].emplace_back(), start_.get(), stop_.get()));
    }
  }

  std::vector<double> times;
  times.reserve(contenders.size());
  for (const auto& samples : milliseconds) {
    times.push_back(1000 * MeanOfMiddleHalf(samples) / launches);
  }
  return times;
}

}  // namespace warpline::kernels
