// A failure ends the process with its message: a benchmark has nothing else to do.
#include <cstdlib>
#include <iostream>
#include <span>
#include <vector>

#include "kernels/cuda/owners.h"
#include "kernels/cuda/status.h"
#include "kernels/gemm/cuda.h"
#include "kernels/sampling/cuda.h"
#include "kernels/screen/cuda.h"
#include "kernels/screen/forecast.h"

namespace warpline::kernels {

constexpr int kMostRows = 1024;

struct Gpu {
  std::unique_ptr<CudaScreen> screen = CudaScreen::Create().value();
  std::unique_ptr<CudaSampler> sampler = CudaSampler::Create().value();
  std::unique_ptr<CudaGemm> gemm = CudaGemm::Create({}).value();
  DeviceMemory workspace = AllocateDevice(CudaGemm::kWorkspaceBytes).value();
  DeviceMemory params = AllocateDevice(kMostRows * sizeof(RowParams)).value();
  std::vector<RowParams> host_params;
  const uint32_t* mask = nullptr;
  const TokenEdit* edits = nullptr;
};

// One launch's memory. screen_gpu.py has the same fields.
struct Call {
  const void* weights;
  void* screen;
  const void* hidden;
  float* sums;
  RowResult* results;
  ScreenReport* reports;
  int64_t tokens;
  int64_t width;
  int64_t rows;
  int64_t stride;
};

static void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::abort();
}

static ScreenArgs ArgsOf(const Gpu& gpu, const Call& call) {
  return {.head = {DType::kBF16, call.weights, call.tokens, call.width, call.screen},
          .hidden = call.hidden,
          .sample = {.kind = InputKind::kLogits,
                     .input = call.sums,
                     .rows = call.rows,
                     .vocabulary = static_cast<int32_t>(call.tokens),
                     .row_stride = call.stride,
                     .params = reinterpret_cast<const RowParams*>(gpu.params.get()),
                     .host_params = gpu.host_params.data(),
                     .edits = gpu.edits,
                     .masks = gpu.mask,
                     .results = call.results},
          .reports = call.reports};
}

// The server's GEMM may use spare rows, and screen_gpu.py leaves room for them.
static GemmArgs GemmOf(const Gpu& gpu, const Call& call) {
  GemmArgs args = ArgsOf(gpu, call).dense();
  args.row_capacity = RoundUp(call.rows, 128);
  return args;
}

extern "C" Gpu* NewGpu() { return new Gpu; }

extern "C" int64_t BytesOfScreen(int64_t tokens, int64_t width) {
  return ScreenBytes(tokens, width);
}

extern "C" int64_t BytesOfResult() { return sizeof(RowResult); }

// All rows share the mask, which may be null, and the edits.
extern "C" void SetOptions(Gpu* gpu, int top_k, float top_p, const uint32_t* mask,
                           const TokenEdit* edits, int edit_count) {
  gpu->mask = mask;
  gpu->edits = edits;
  gpu->host_params.assign(kMostRows, {.top_k = top_k,
                                      .top_p = top_p,
                                      .repetition_penalty = 1.2F,
                                      .edit_count = edit_count,
                                      .first_mask_word = mask == nullptr ? -1 : 0});
  for (int row = 0; row < kMostRows; ++row) gpu->host_params[row].row_key = row;
  Check(CudaStatus(cudaMemcpy(gpu->params.get(), gpu->host_params.data(),
                              kMostRows * sizeof(RowParams), cudaMemcpyDefault),
                   "cudaMemcpy"));
}

// How many bits of each code the screen reads, or 0 if it would not be used.
extern "C" int BitsInService(Gpu* gpu, const Call* call) {
  const ScreenedHead head = ArgsOf(*gpu, *call).head;
  const auto rows = std::span(gpu->host_params).first(call->rows);
  return CudaScreen::Pays(head, rows) ? screen::QuickestBits(head, rows) : 0;
}

extern "C" void Build(Gpu* gpu, const Call* call, cudaStream_t stream) {
  Check(gpu->screen->Build({ArgsOf(*gpu, *call).head, 0, call->tokens}, stream));
}

extern "C" void PlanGemm(Gpu* gpu, const Call* call, cudaStream_t /*stream*/) {
  Check(gpu->gemm->Plan(GemmOf(*gpu, *call)).status());
}

extern "C" void Gemm(Gpu* gpu, const Call* call, cudaStream_t stream) {
  Check(gpu->gemm->Run(GemmOf(*gpu, *call), gpu->workspace.get(), stream));
}

extern "C" void Screen(Gpu* gpu, const Call* call, cudaStream_t stream) {
  Check(gpu->screen->Run(ArgsOf(*gpu, *call), gpu->workspace.get(), stream));
}

extern "C" void Sample(Gpu* gpu, const Call* call, cudaStream_t stream) {
  Check(gpu->sampler->Run(ArgsOf(*gpu, *call).sample, gpu->workspace.get(), stream));
}

}  // namespace warpline::kernels
