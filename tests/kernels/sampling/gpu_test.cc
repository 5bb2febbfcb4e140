// Every way in which a GPU can lay out a launch gives the CPU's bits.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "kernels/cuda/status.h"
#include "kernels/sampling/cuda.h"
#include "kernels/sampling/cuda_launch.h"
#include "tests/kernels/sampling/fixture.h"
#include "tests/kernels/sampling/random_rows.h"

namespace warpline::kernels {
namespace {

const sampling::Limits& GpuLimits() {
  static const sampling::Limits limits = sampling::PrepareKernels().value();
  return limits;
}

// Those of the smallest GPU that runs this code.
sampling::Limits LeastLimits() {
  return {1, sampling::kLeastSharedBytes,
          std::min(GpuLimits().cluster_blocks, sampling::kLeastClusterBlocks)};
}

void ExpectPlansToMatch(const Batch& batch, const std::vector<sampling::Plan>& plans,
                        const sampling::Limits& limits = GpuLimits()) {
  const Outputs cpu = Sample(Backend::kCpu, batch);
  ExpectSameBits(batch, Sample(Backend::kCuda, batch), cpu);
  for (const sampling::Plan& plan : plans) {
    SCOPED_TRACE(::testing::Message()
                 << plan.blocks_per_row << " blocks, " << plan.candidates << " candidates, spread "
                 << plan.spread << ", in workspace " << plan.arrays_in_workspace << ", defers "
                 << plan.defers_raw);
    const Outputs gpu =
        SampleOnGpu(batch, [&](const SampleArgs& args, void* workspace, cudaStream_t stream) {
          return sampling::LaunchRows({args, {}, workspace, stream}, sampling::NeedsOf(args), plan,
                                      limits);
        });
    ExpectSameBits(batch, gpu, cpu);
  }
}

// A launch's kernel depends on whether any row is edited, and on the most that any row reports.
void ExpectEveryKernelToMatch(const Batch& whole, const std::vector<sampling::Plan>& plans,
                              const sampling::Limits& limits = GpuLimits()) {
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
      ExpectPlansToMatch(batch, plans, limits);
    }
  }
}

// Small enough for compute-sanitizer's racecheck, which is very slow on large clusters.
TEST(SamplingOnGpu, EveryPathMatchesTheCpu) {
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
  ExpectEveryKernelToMatch(
      batch,
      {{2, 512}, {4, 4096}, {.blocks_per_row = 2, .candidates = 512, .arrays_in_workspace = true}});
}

TEST(SamplingOnGpu, EveryPathOfALargeKMatchesTheCpu) {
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
  add(Pattern::kPeaked, {.top_k = 3000, .temperature = 0.8});  // The k-th is too light to matter.
  ExpectPlansToMatch(batch, {{1, 1200, true}, {2, 8192, true}});
}

TEST(SamplingOnGpu, EveryPathOfReportsMatchesTheCpu) {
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
  ExpectPlansToMatch(
      batch, {{1, 512}, {2, 512}, {.blocks_per_row = 2, .candidates = 512, .defers_raw = true}});
}

void ExpectEveryPlanToMatch(const Batch& batch) {
  std::vector<sampling::Plan> plans = {{.arrays_in_workspace = true, .defers_raw = true}};
  for (int32_t blocks = 1; blocks <= sampling::kMaxClusterBlocks; blocks *= 2) {
    plans.insert(plans.end(), {{blocks, kMaxListSize + 4}, {blocks, sampling::kMaxCandidates}});
  }
  ExpectEveryKernelToMatch(batch, plans);
}

TEST(SamplingOnGpu, EveryPlanMatchesTheCpuOnProbabilities) {
  WARPLINE_NEEDS_GPU();
  ExpectEveryPlanToMatch(RandomBatch({}, 50257, 400));
}

TEST(SamplingOnGpu, EveryPlanMatchesTheCpuOnF32) {
  WARPLINE_NEEDS_GPU();
  ExpectEveryPlanToMatch(RandomBatch({InputKind::kLogits}, 128256, 150));
}

TEST(SamplingOnGpu, EveryPlanMatchesTheCpuOnF16) {
  WARPLINE_NEEDS_GPU();
  ExpectEveryPlanToMatch(RandomBatch({InputKind::kLogits, DType::kF16}, 151935, 80));
}

TEST(SamplingOnGpu, EveryPlanMatchesTheCpuOnBF16) {
  WARPLINE_NEEDS_GPU();
  ExpectEveryPlanToMatch(RandomBatch({InputKind::kLogits, DType::kBF16}, 16387, 600));
}

TEST(SamplingOnGpu, EveryPlanMatchesTheCpuWithAHead) {
  WARPLINE_NEEDS_GPU();
  ExpectEveryPlanToMatch(WithHead(RandomBatch({InputKind::kLogits}, 50257, 200)));
}

TEST(SamplingOnGpu, TheLargestRowsMatchTheCpu) {
  WARPLINE_NEEDS_GPU();
  // The largest share of a row that a block takes where there are clusters.
  ExpectEveryKernelToMatch(RandomBatch({InputKind::kLogits}, 163839, 30),
                           {{1, sampling::kMaxCandidates}});
  // Without clusters, the workspace holds fewer rows than these.
  const Batch largest = RandomBatch({InputKind::kLogits}, kMaxVocabulary, 40);
  ExpectPlansToMatch(largest, {{8}, {sampling::kMaxScouts}});
  ExpectEveryKernelToMatch(largest, {{1}, {2}}, LeastLimits());
}

TEST(SamplingOnGpu, SpreadCandidatesMatchTheCpu) {
  WARPLINE_NEEDS_GPU();
  std::vector<sampling::Plan> plans;
  for (int32_t blocks = sampling::kMaxClusterBlocks; blocks > 0; blocks /= 2) {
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

// Most of these draws can be made without finding the k-th token. In about one of 100, leaving out
// the light tokens before it would give another token.
TEST(SamplingOnGpu, TheLightestOfALargeKStillCount) {
  WARPLINE_NEEDS_GPU();
  Random random(9);
  std::uniform_real_distribution<float> factor(0.5, 1);
  std::vector<float> probs(50257);
  for (size_t i = 0; i < probs.size(); ++i)
    probs[i] = factor(random) * (i % 50 == 0 ? 2e-4F : 1e-8F);
  probs[777] = 1;
  for (const InputKind kind : {InputKind::kProbs, InputKind::kLogits}) {
    Batch batch = {kind};
    batch.Add(probs, {});
    batch.params.resize(3000);
    for (RowParams& params : batch.params) params = {.seed = random(), .top_k = 5000};
    ExpectPlansToMatch(batch, {{1, 8192, true}, {8, 8192, true}});
    for (float& value : probs) value = std::log(value);
  }
}

TEST(SamplingOnGpu, ALaunchCanBeCalledOff) {
  WARPLINE_NEEDS_GPU();
  const Batch batch = RandomBatch({InputKind::kLogits}, 50257, 12);
  const std::unique_ptr<CudaSampler> sampler = CudaSampler::Create().value();
  const auto sample_if = [&](uint32_t flag) {
    const DeviceMemory word = CopyToDevice(std::as_bytes(std::span(&flag, 1)));
    return SampleOnGpu(batch, [&](SampleArgs args, void* workspace, cudaStream_t stream) {
      args.only_if = reinterpret_cast<const uint32_t*>(word.get());
      return sampler->Run(args, workspace, stream);
    });
  };
  EXPECT_EQ(sample_if(0).tokens(), std::vector(12, kUnwritten));
  ExpectSameBits(batch, sample_if(1), Sample(Backend::kCpu, batch));
}

// Gives every row `params`, and draws with them as one SameDraw.
void ExpectSameDrawToMatch(Batch batch, RowParams params, bool row_seeds, bool row_steps) {
  const size_t rows = batch.params.size();
  Random random(rows);
  std::vector<uint64_t> numbers(2 * rows);  // A seed and a step for each row.
  for (uint64_t& number : numbers) number = random();
  for (size_t row = 0; row < rows; ++row) {
    batch.params[row] = params;
    if (row_seeds) batch.params[row].seed = numbers[2 * row];
    if (!row_seeds) batch.params[row].row_key += row;
    batch.params[row].step = numbers[row_steps ? 2 * row + 1 : 1];
  }
  const Outputs cpu = Sample(Backend::kCpu, batch);

  const DeviceMemory device_numbers = CopyToDevice(std::as_bytes(std::span(numbers)));
  const auto* seeds = reinterpret_cast<const uint64_t*>(device_numbers.get());
  const PinnedMemory tokens = AllocatePinned(rows * sizeof(int64_t)).value();
  const PinnedMemory statuses = AllocatePinned(rows * sizeof(int32_t)).value();
  const SameDraw same = {.params = params,
                         .keys_by_row = !row_seeds,
                         .seeds = {row_seeds ? seeds : nullptr, 2},
                         .steps = {seeds + 1, row_steps ? 2 : 0},
                         .tokens = reinterpret_cast<int64_t*>(tokens.get()),
                         .statuses = reinterpret_cast<int32_t*>(statuses.get())};
  const std::unique_ptr<CudaSampler> sampler = CudaSampler::Create().value();
  SampleOnGpu(batch, [&](const SampleArgs& args, void* workspace, cudaStream_t stream) {
    return sampler->Draw(args, same, sampler->needs_workspace() ? workspace : nullptr, stream);
  });
  for (size_t row = 0; row < rows; ++row) {
    ASSERT_EQ(same.tokens[row], cpu.results[row].token) << row << ": " << Describe(batch, row);
    ASSERT_EQ(same.statuses[row], static_cast<int32_t>(cpu.results[row].status)) << row;
  }
}

TEST(SamplingOnGpu, EveryPathOfTheSameDrawMatchesTheCpu) {
  WARPLINE_NEEDS_GPU();
  Batch batch = RandomBatch({InputKind::kLogits}, 17001, 3);
  batch.Add(std::vector<float>(17001, NAN), {});
  // The rows' keys carry into their high half.
  const RowParams params = {
      .seed = 5, .row_key = 0xfffffffe, .top_k = 40, .top_p = 0.9, .temperature = 3};
  ExpectSameDrawToMatch(batch, params, /*row_seeds=*/false, /*row_steps=*/false);
  ExpectSameDrawToMatch(WithHead(batch), {.top_k = 2000}, /*row_seeds=*/true, /*row_steps=*/true);
}

TEST(SamplingOnGpu, TheSameDrawServesMoreRowsThanTheWorkspaceHolds) {
  WARPLINE_NEEDS_GPU();
  Random random(8);
  Batch batch = {InputKind::kLogits, DType::kBF16};
  batch.Add(MakeRow(Pattern::kFlat, batch.kind, kMaxVocabulary, random), {});
  batch.params.resize(100);
  for (const bool row_seeds : {false, true}) {
    ExpectSameDrawToMatch(batch, {.top_k = 50}, row_seeds, /*row_steps=*/true);
  }
}

TEST(SamplingOnGpu, AGraphReplaysALaunch) {
  WARPLINE_NEEDS_GPU();
  const Batch batch = RandomBatch({InputKind::kLogits}, 50257, 12);
  const std::unique_ptr<CudaSampler> sampler = CudaSampler::Create().value();
  const Outputs gpu =
      SampleOnGpu(batch, [&](const SampleArgs& args, void* workspace, cudaStream_t stream) {
        cudaGraph_t graph = nullptr;
        cudaGraphExec_t replay = nullptr;
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        absl::Status status = sampler->Run(args, workspace, stream);
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaStreamEndCapture(stream, &graph));
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaGraphInstantiate(&replay, graph));
        for (int i = 0; i < 2; ++i) WARPLINE_RETURN_IF_CUDA_ERROR(cudaGraphLaunch(replay, stream));
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaGraphExecDestroy(replay));
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaGraphDestroy(graph));
        return status;
      });
  ExpectSameBits(batch, gpu, Sample(Backend::kCpu, batch));
}

}  // namespace
}  // namespace warpline::kernels
