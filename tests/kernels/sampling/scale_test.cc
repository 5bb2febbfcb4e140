// Launches that are too large or too many for the shared suite, and each back end's own variants.
#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <sys/mman.h>

#include <cmath>
#include <numeric>

#include "kernels/sampling/cpu.h"
#include "tensor/half.h"
#include "tests/kernels/sampling/random_rows.h"
#include "tests/support/gpu.h"

#ifdef WARPLINE_CUDA
#include "kernels/gemm/cuda.h"
#include "kernels/sampling/cuda.h"
#include "kernels/sampling/cuda_launch.h"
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

void ExpectSameBits(const Batch& batch, const Outputs& actual, const Outputs& expected) {
  for (size_t row = 0; row < expected.results.size(); ++row) {
    ASSERT_EQ(actual.bits_of(row), expected.bits_of(row))
        << "row " << row << ": " << Describe(batch, row);
  }
}

Batch RandomBatch(Batch batch, int32_t vocabulary, int rows) {
  Random random(vocabulary);
  for (int row = 0; row < rows; ++row) {
    AddRandomRow(batch, vocabulary, random);
    if (row % 3 != 0) GiveRandomTask(batch, random);
  }
  return batch;
}

Batch WithHead(Batch batch) {
  Random random(1);
  batch.SetHead(MakeRow(Pattern::kFlat, batch.kind, batch.vocabulary, random), 0.7, 20);
  return batch;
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

void ExpectPlansToMatch(const Batch& batch, const std::vector<sampling::Plan>& plans) {
  const Outputs cpu = Sample(Backend::kCpu, batch);
  ExpectSameBits(batch, Sample(Backend::kCuda, batch), cpu);
  for (const sampling::Plan& plan : plans) {
    SCOPED_TRACE(::testing::Message() << plan.blocks_per_row << " blocks, " << plan.candidates
                                      << " candidates, spread " << plan.spread);
    const Outputs gpu = SampleOnGpu(batch, [&](const SampleArgs& args, cudaStream_t stream) {
      return sampling::LaunchRows(args, plan, stream);
    });
    ExpectSameBits(batch, gpu, cpu);
  }
}

// A launch's kernel depends on whether any row is edited, and on the most that any row reports.
void ExpectEveryKernelToMatch(const Batch& whole, const std::vector<sampling::Plan>& plans) {
  enum Reports { kAny, kRaw, kNone };
  for (const bool edits : {true, false}) {
    if (edits && whole.kind == InputKind::kProbs) continue;
    for (const Reports reports : {kAny, kRaw, kNone}) {
      SCOPED_TRACE(::testing::Message() << "edits " << edits << ", reports " << reports);
      Batch batch = whole;
      for (RowParams& params : batch.params) {
        if (!edits) {
          params.edit_count = 0;
          params.first_mask_word = -1;
        }
        if (reports == kAny) continue;
        if (reports == kNone || params.task == RowTask::kTop) params.task = RowTask::kDraw;
        params.mode = LogprobsMode::kRaw;
        params.list_size = -1;
        // The raw top n of an edited row would take a second launch.
        const bool edited = params.edit_count > 0 || params.first_mask_word >= 0;
        const int32_t most = reports == kNone ? -1 : edited ? 0 : kMaxTopLogprobs;
        params.top_logprobs = std::min(params.top_logprobs, most);
      }
      ExpectPlansToMatch(batch, plans);
    }
  }
}

// Small enough for compute-sanitizer's racecheck, which is very slow on large clusters.
TEST(SamplingScale, EveryPathMatchesTheCpu) {
  WARPLINE_NEEDS_GPU();
  Random random(4);
  Batch batch = {.kind = InputKind::kLogits};
  const auto add = [&](Pattern pattern, const RowParams& params) {
    batch.Add(MakeRow(pattern, batch.kind, 5003, random), params);
  };
  add(Pattern::kFlat, {.top_k = 20, .top_p = 0.3, .top_logprobs = 5});  // A few candidates.
  add(Pattern::kFlat, {.top_k = 140, .top_p = 0.1});                    // Many.
  add(Pattern::kUniform, {.top_k = 70, .top_logprobs = 12});            // Too many, all tied.
  add(Pattern::kPeaked, {.top_k = 4000});                               // No estimate.
  add(Pattern::kFlat, {.top_p = 0.1});                                  // The whole row.
  batch.Edit({{7, 2, 1, 1}, {5002, -INFINITY}});
  batch.Allow({1, 7, 900, 5002});
  batch.Add(std::vector<float>(5003, NAN), {});
  ExpectEveryKernelToMatch(batch, {{2, 512}, {4, 4096}});
}

TEST(SamplingScale, EveryPathOfALargeKMatchesTheCpu) {
  WARPLINE_NEEDS_GPU();
  Random random(6);
  Batch batch = {.kind = InputKind::kLogits};
  const auto add = [&](Pattern pattern, const RowParams& params) {
    batch.Add(MakeRow(pattern, batch.kind, 16001, random), params);
  };
  add(Pattern::kFlat, {.top_k = 1100, .top_p = 0.2});  // Groups of a segment, and several rounds.
  add(Pattern::kLowIdsFirst, {.top_k = 1500});         // Groups of four tokens, and uneven tiles.
  add(Pattern::kFewLevels, {.top_k = 1100});           // Too many in the k-th's bin.
  add(Pattern::kPeaked, {.top_k = 1100, .temperature = 0.1});  // Fewer than k have weight.
  ExpectPlansToMatch(batch, {{1, 1200, true}, {2, 8192, true}});
}

TEST(SamplingScale, EveryPathOfReportsMatchesTheCpu) {
  WARPLINE_NEEDS_GPU();
  Random random(5);
  Batch batch = {.kind = InputKind::kLogits};
  const auto add = [&](Pattern pattern, const RowParams& params) {
    batch.Add(MakeRow(pattern, batch.kind, 2503, random), params);
  };
  constexpr LogprobsMode kProcessed = LogprobsMode::kProcessed;
  // A kept set among candidates, with raw log-probabilities from a second launch.
  add(Pattern::kFlat, {.top_k = 20, .top_p = 0.5, .top_logprobs = 2, .list_size = 30});
  batch.Edit({{7, 2, 1, 1}, {2502, 3}});
  // A nucleus of the whole row, which ends among ties.
  add(Pattern::kFewLevels,
      {.top_p = 0.3, .task = RowTask::kScore, .mode = kProcessed, .list_size = 5});
  add(Pattern::kFlat, {.task = RowTask::kScore, .token = 2502});
  add(Pattern::kFlat, {.task = RowTask::kTop, .list_size = 140});
  add(Pattern::kFlat, {.task = RowTask::kTop, .list_size = 3});
  batch.Allow({});
  batch.SetHead(std::vector<float>(2503, 0.5), 0.7, 20);
  ExpectPlansToMatch(batch, {{1, 512}, {2, 512}});
}

TEST(SamplingScale, EveryPlanMatchesTheCpu) {
  WARPLINE_NEEDS_GPU();
  std::vector<sampling::Plan> plans;
  const int most_blocks = sampling::PrepareKernels().value();
  RecordProperty("most_blocks", most_blocks);
  for (int32_t blocks = 1; blocks <= most_blocks; blocks *= 2) {
    plans.insert(plans.end(), {{blocks, kMaxListSize + 4}, {blocks, sampling::kMaxCandidates}});
  }
  ExpectEveryKernelToMatch(RandomBatch({InputKind::kLogits, DType::kBF16}, 16387, 600), plans);
  ExpectEveryKernelToMatch(RandomBatch({}, 50257, 400), plans);
  ExpectEveryKernelToMatch(RandomBatch({InputKind::kLogits}, 128256, 150), plans);
  ExpectEveryKernelToMatch(RandomBatch({InputKind::kLogits, DType::kF16}, 151935, 80), plans);
  ExpectEveryKernelToMatch(WithHead(RandomBatch({InputKind::kLogits}, 50257, 200)), plans);
  // The largest share of a row that one block takes, and the largest row on a portable cluster.
  ExpectEveryKernelToMatch(RandomBatch({InputKind::kLogits}, 163839, 30),
                           {{1, sampling::kMaxCandidates}});
  ExpectEveryKernelToMatch(RandomBatch({InputKind::kLogits}, kMaxVocabulary, 20),
                           {{8, sampling::kMaxCandidates}});
}

TEST(SamplingScale, SpreadCandidatesMatchTheCpu) {
  WARPLINE_NEEDS_GPU();
  std::vector<sampling::Plan> plans;
  for (int32_t blocks = sampling::PrepareKernels().value(); blocks > 0; blocks /= 2) {
    plans.push_back({blocks, sampling::kMaxCandidates, /*spread=*/true});
  }
  Random random(7);
  for (const auto& [shape, vocabulary] : {std::pair<Batch, int32_t>{{}, 50257},
                                          {{InputKind::kLogits}, 128256},
                                          {{InputKind::kLogits, DType::kBF16}, 151935},
                                          {{InputKind::kProbs, DType::kF16}, 16387}}) {
    Batch batch = RandomBatch(shape, vocabulary, 96);
    for (RowParams& params : batch.params) {
      const auto k = static_cast<int32_t>(1025 + random() % 7000);
      params = {.seed = params.seed,
                .top_k = k,
                .top_p = params.top_p,
                .temperature = params.temperature};
    }
    ExpectPlansToMatch(batch, plans);
  }
}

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
  ExpectRowNumbers(SampleOnGpu(ManyRows(), [&](SampleArgs args, cudaStream_t stream) {
    args.input = input.get();
    args.row_stride = args.vocabulary = kVocabulary;
    return sampler->Run(args, stream);
  }));
}

TEST(SamplingScale, TenThousandLaunchesFinishBesideAGemm) {
  WARPLINE_NEEDS_GPU();
  constexpr int64_t kSide = 4096;
  const std::vector<uint16_t> ones(kSide * kSide, FloatToF16(1));
  const DeviceMemory operand = CopyToDevice(std::as_bytes(std::span(ones)));
  const DeviceMemory product = CopyToDevice(std::as_bytes(std::span(ones)));
  const DeviceMemory workspace = AllocateDevice(CudaGemm::kWorkspaceBytes).value();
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
  const Outputs gpu = SampleOnGpu(batch, [&](const SampleArgs& args, cudaStream_t stream) {
    absl::Status status;
    for (int launch = 0; launch < 10000; ++launch) {
      if (launch % 10 == 0) status.Update(gemm->Run(gemm_args, workspace.get(), beside.get()));
      status.Update(sampler->Run(args, stream));
    }
    return status;
  });
  EXPECT_EQ(cudaStreamSynchronize(beside.get()), cudaSuccess);
  ExpectSameBits(batch, gpu, Sample(Backend::kCpu, batch));
}

#endif

}  // namespace
}  // namespace warpline::kernels
