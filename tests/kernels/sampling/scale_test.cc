// Launches that are too large or too many for the shared suite, and the CPU's instruction sets.
#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <sys/mman.h>

#include <cmath>
#include <numeric>

#include "kernels/sampling/cpu.h"
#include "tensor/half.h"
#include "tests/kernels/sampling/fixture.h"
#include "tests/kernels/sampling/random_rows.h"
#include "tests/support/gpu.h"

#ifdef WARPLINE_CUDA
#include "kernels/gemm/cuda.h"
#include "kernels/sampling/cuda.h"
#endif

namespace warpline::kernels {
namespace {

// Row r is one-hot at r, and the last rows start past element 2^31.
constexpr int64_t kRows = 16800;
constexpr int32_t kVocabulary = 128256;

Batch ManyRows() {
  Batch batch;
  batch.Add({{1}}, {});
  batch.params.resize(kRows);
  for (int64_t row = 0; row < kRows; row += 2) batch.params[row].top_k = 50;
  return batch;
}

void ExpectRowNumbers(const Outputs& outputs) {
  std::vector<int32_t> expected(kRows);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(outputs.tokens(), expected);
}

TEST(SamplingScale, OffsetsPassTwoToThe31OnCpu) {
  // Pages that are never written take no memory.
  const size_t bytes = kRows * kVocabulary * sizeof(uint16_t);
  void* input = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(input, MAP_FAILED);
  madvise(input, bytes, MADV_NOHUGEPAGE);
  for (int64_t row = 0; row < kRows; ++row) {
    static_cast<uint16_t*>(input)[row * kVocabulary + row] = FloatToBF16(1);
  }
  const Batch batch = ManyRows();
  Outputs outputs = {std::vector<RowResult>(kRows)};
  ThreadPool pool(2);
  SampleOnCpu({.dtype = DType::kBF16,
               .input = input,
               .rows = kRows,
               .vocabulary = kVocabulary,
               .row_stride = kVocabulary,
               .params = batch.params.data(),
               .results = outputs.results.data()},
              pool);
  munmap(input, bytes);
  ExpectRowNumbers(outputs);
}

TEST(SamplingScale, EveryInstructionSetGivesTheSameBits) {
  for (const Batch& batch :
       {RandomBatch({}, 3001, 200), RandomBatch({InputKind::kLogits}, 3001, 200),
        RandomBatch({InputKind::kProbs, DType::kF16}, 3001, 200),
        WithHead(RandomBatch({InputKind::kLogits}, 3001, 50)),
        RandomBatch({InputKind::kLogits, DType::kBF16}, 3001, 200)}) {
    const Outputs best = Sample(Backend::kCpu, batch);
    for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
      SCOPED_TRACE(hwy::TargetName(targets & -targets));
      hwy::SetSupportedTargetsForTest(targets);
      ExpectSameBits(batch, Sample(Backend::kCpu, batch), best);
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

#ifdef WARPLINE_CUDA

TEST(SamplingScale, OffsetsPassTwoToThe31OnCuda) {
  WARPLINE_NEEDS_GPU();
  const size_t bytes = kRows * kVocabulary * sizeof(float);
  const DeviceMemory input = AllocateDevice(bytes).value();
  const std::vector<float> ones(kRows, 1);
  ASSERT_EQ(cudaMemset(input.get(), 0, bytes), cudaSuccess);
  ASSERT_EQ(cudaMemcpy2D(input.get(), (kVocabulary + 1) * sizeof(float), ones.data(), sizeof(float),
                         sizeof(float), kRows, cudaMemcpyHostToDevice),
            cudaSuccess);
  const std::unique_ptr<CudaSampler> sampler = CudaSampler::Create().value();
  ExpectRowNumbers(
      SampleOnGpu(ManyRows(), [&](SampleArgs args, void* workspace, cudaStream_t stream) {
        args.input = input.get();
        args.row_stride = args.vocabulary = kVocabulary;
        return sampler->Run(args, workspace, stream);
      }));
}

TEST(SamplingScale, TenThousandLaunchesFinishBesideAGemm) {
  WARPLINE_NEEDS_GPU();
  constexpr int64_t kSide = 4096;
  const std::vector<uint16_t> ones(kSide * kSide, FloatToF16(1));
  const DeviceMemory operand = CopyToDevice(std::as_bytes(std::span(ones)));
  const DeviceMemory product = CopyToDevice(std::as_bytes(std::span(ones)));
  const DeviceMemory gemm_workspace = AllocateDevice(CudaGemm::kWorkspaceBytes).value();
  const GemmArgs gemm_args = {.a = operand.get(),
                              .b = operand.get(),
                              .c = product.get(),
                              .m = kSide,
                              .n = kSide,
                              .k = kSide,
                              .c_stride = kSide,
                              .row_capacity = kSide};
  const std::unique_ptr<CudaGemm> gemm = CudaGemm::Create({.use_cublas = false}).value();
  const std::unique_ptr<CudaSampler> sampler = CudaSampler::Create().value();
  const CudaStream beside = CreateStream().value();

  const Batch batch = RandomBatch({}, kVocabulary, 8);
  const Outputs gpu =
      SampleOnGpu(batch, [&](const SampleArgs& args, void* workspace, cudaStream_t stream) {
        absl::Status status;
        for (int launch = 0; launch < 10000; ++launch) {
          if (launch % 10 == 0)
            status.Update(gemm->Run(gemm_args, gemm_workspace.get(), beside.get()));
          status.Update(sampler->Run(args, workspace, stream));
        }
        return status;
      });
  EXPECT_EQ(cudaStreamSynchronize(beside.get()), cudaSuccess);
  ExpectSameBits(batch, gpu, Sample(Backend::kCpu, batch));
}

#endif

}  // namespace
}  // namespace warpline::kernels
