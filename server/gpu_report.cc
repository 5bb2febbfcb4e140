#include "server/gpu_report.h"

#include <cublasLt.h>

#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda/status.h"
#include "kernels/gemm/cuda.h"
#include "kernels/gemm/plan/cublas.h"
#include "kernels/sampling/cuda.h"
#include "kernels/timing/read_once.h"
#include "kernels/timing/timer.h"
#include "server/backend/cpu_backend.h"
#include "server/backend/cuda_backend.h"
#include "server/ops/table.h"

namespace warpline::server {
namespace {

using kernels::Contender;
using kernels::CudaGemm;
using kernels::GemmArgs;
using kernels::RowParams;
using kernels::RowTask;

constexpr int kRounds = 8;
constexpr int32_t kVocabulary = 128256;
constexpr int32_t kListed = 20;

// FlashInfer-Bench's two layers, then Llama 3 8B's head, and Llama 3 70B's layer with the longest
// K.
struct Layer {
  int64_t n;
  int64_t k;
  DType result;
  std::vector<int64_t> rows;
};

std::vector<Layer> Layers() {
  return {{4096, 4096, DType::kF16, {1, 16, 256, 1024, 8192}},
          {5120, 2048, DType::kF16, {1, 16, 128, 1024, 8828}},
          {kVocabulary, 4096, DType::kF32, {1, 64}},
          {8192, 28672, DType::kF16, {1, 1024}}};
}

absl::Status PrintHeading(int ordinal) {
  cudaDeviceProp gpu{};
  int driver = 0;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&gpu, ordinal));
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaDriverGetVersion(&driver));
  const size_t cublas = cublasLtGetVersion();
  absl::PrintF(
      "%s: compute capability %d.%d, %d multiprocessors, %d MiB.\n"
      "Warpline %s, a driver for CUDA %d.%d, cuBLASLt %d.%d.%d%s.\n",
      gpu.name, gpu.major, gpu.minor, gpu.multiProcessorCount, gpu.totalGlobalMem >> 20,
      WARPLINE_VERSION, driver / 1000, driver % 1000 / 10, cublas / 10000, cublas / 100 % 100,
      cublas % 100,
      kernels::HasFaultyAlgorithm(gpu.major, cublas) ? ", whose algorithm 66 Warpline avoids" : "");
  return absl::OkStatus();
}

absl::Status PrintChecks(Backend& backend) {
  const std::unique_ptr<Backend> cpu = CreateCpuBackend();
  WARPLINE_ASSIGN_OR_RETURN(const auto stream, backend.CreateStream(0));
  WARPLINE_ASSIGN_OR_RETURN(const auto reference, cpu->CreateStream(0));
  absl::PrintF("\n| Operation | Against the CPU |\n|---|---|\n");
  absl::Status first_failure;
  for (const Operation& operation : Operations()) {
    if (operation.self_check == nullptr) continue;
    const absl::Status status = operation.self_check(*stream, *reference);
    absl::PrintF("| %s | %s |\n", operation.name,
                 status.ok() ? "passed" : absl::StrCat("**FAILED**: ", status.message()));
    std::fflush(stdout);
    first_failure.Update(status);
  }
  return first_failure;
}

class Timings {
 public:
  absl::Status Print(bool use_cublas) {
    WARPLINE_ASSIGN_OR_RETURN(timer_, kernels::Timer::Create());
    WARPLINE_ASSIGN_OR_RETURN(
        workspace_, kernels::AllocateDevice(CudaGemm::kWorkspaceBytes + CudaGemm::kSlackBytes));
    WARPLINE_ASSIGN_OR_RETURN(planned_, CudaGemm::Create({.use_cublas = use_cublas}));
    WARPLINE_ASSIGN_OR_RETURN(own_, CudaGemm::Create({.use_cublas = false}));
    WARPLINE_ASSIGN_OR_RETURN(cublas_, kernels::CublasGemm::Create());
    WARPLINE_ASSIGN_OR_RETURN(sampler_, kernels::CudaSampler::Create());

    absl::PrintF(
        "\n| GEMM, N × K | M | Runs on | µs | Times reading B once | Speed against cuBLASLt "
        "| Own kernel against cuBLASLt |\n|---|---|---|---|---|---|---|\n");
    for (const Layer& layer : Layers()) {
      for (const int64_t m : layer.rows) WARPLINE_RETURN_IF_ERROR(PrintGemm(layer, m));
    }
    absl::PrintF("\n| %d f16 logits a row | Rows | µs | Times reading them once |\n", kVocabulary);
    absl::PrintF("|---|---|---|---|\n");
    for (const auto& [name, params] : {std::pair("sample, top-k 50", RowParams{.top_k = 50}),
                                       {"score", {.task = RowTask::kScore}},
                                       {"top 20", {.task = RowTask::kTop, .list_size = kListed}}}) {
      for (const int64_t rows : {1, 256}) WARPLINE_RETURN_IF_ERROR(PrintRows(name, params, rows));
    }
    return absl::OkStatus();
  }

 private:
  // Microseconds for each contender, and last for reading B once.
  absl::StatusOr<std::vector<double>> Time(std::vector<Contender> contenders,
                                           const GemmArgs& shape) {
    contenders.push_back(kernels::ReadingB(timer_->stream()));
    for (const Contender& contender : contenders) {
      WARPLINE_RETURN_IF_ERROR(timer_->Try(contender, shape));
    }
    return timer_->Time(contenders, shape, kernels::Method::kReplayed, kRounds);
  }

  absl::Status PrintGemm(const Layer& layer, int64_t m) {
    const GemmArgs shape = kernels::TimedShape(m, layer.n, layer.k, layer.result);
    WARPLINE_ASSIGN_OR_RETURN(const kernels::GemmEngine engine, planned_->Plan(shape));
    void* workspace = workspace_.get();
    cudaStream_t stream = timer_->stream();
    WARPLINE_ASSIGN_OR_RETURN(
        const std::vector<double> times,
        Time({[&](const GemmArgs& args) { return planned_->Run(args, workspace, stream); },
              [&](const GemmArgs& args) { return own_->Run(args, workspace, stream); },
              [&](const GemmArgs& args) { return cublas_->RunDefault(args, workspace, stream); }},
             shape));
    absl::PrintF("| %d × %d | %d | %s | %.1f | %.2f | %.2f | %.2f |\n", shape.n, shape.k, m,
                 engine == kernels::GemmEngine::kCublas ? "cuBLASLt" : "own kernel", times[0],
                 times[0] / times[3], times[2] / times[0], times[2] / times[1]);
    std::fflush(stdout);
    return absl::OkStatus();
  }

  // The timer's B stands for the logits, and its C takes the answers.
  absl::Status PrintRows(const char* name, const RowParams& options, int64_t rows) {
    std::vector<RowParams> params(rows, options);
    for (int32_t row = 0; row < rows; ++row) {
      params[row].row_key = row;
      params[row].first_listed = row * kListed;
    }
    const size_t bytes = rows * sizeof(RowParams);
    WARPLINE_ASSIGN_OR_RETURN(const kernels::DeviceMemory copy, kernels::AllocateDevice(bytes));
    WARPLINE_RETURN_IF_CUDA_ERROR(
        cudaMemcpyAsync(copy.get(), params.data(), bytes, cudaMemcpyDefault, timer_->stream()));
    const auto run = [&](const GemmArgs& args) {
      auto* lists = static_cast<kernels::TokenLogprob*>(args.c);
      return sampler_->Run(
          {.kind = kernels::InputKind::kLogits,
           .dtype = args.operand,
           .input = args.b,
           .rows = rows,
           .vocabulary = kVocabulary,
           .row_stride = kVocabulary,
           .params = reinterpret_cast<const RowParams*>(copy.get()),
           .host_params = params.data(),
           .results = reinterpret_cast<kernels::RowResult*>(lists + rows * kListed),
           .lists = lists},
          workspace_.get(), timer_->stream());
    };
    WARPLINE_ASSIGN_OR_RETURN(const std::vector<double> times,
                              Time({run}, {.n = rows, .k = kVocabulary}));
    absl::PrintF("| %s | %d | %.1f | %.2f |\n", name, rows, times[0], times[0] / times[1]);
    return absl::OkStatus();
  }

  std::optional<kernels::Timer> timer_;
  kernels::DeviceMemory workspace_;
  std::unique_ptr<CudaGemm> planned_;
  std::unique_ptr<CudaGemm> own_;
  std::optional<kernels::CublasGemm> cublas_;
  std::unique_ptr<kernels::CudaSampler> sampler_;
};

}  // namespace

absl::Status PrintGpuReport(int ordinal, bool use_cublas) {
  // No check waits for a plan, so these would run on our own kernel anyway.
  WARPLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend,
                            CreateCudaBackend({.devices = {ordinal}, .use_cublas = false}));
  WARPLINE_RETURN_IF_ERROR(PrintHeading(ordinal));
  absl::Status status = PrintChecks(*backend);
  const absl::Status timed = Timings().Print(use_cublas);
  status.Update(absl::IsResourceExhausted(timed)
                    ? absl::ResourceExhaustedError("timing needs 4.5 GiB of free GPU memory")
                    : timed);
  return status;
}

}  // namespace warpline::server
