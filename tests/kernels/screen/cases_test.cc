// That the screen serves what it should with few candidates, and falls back when it must.
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>

#include "kernels/screen/cpu.h"
#include "kernels/screen/cuda/layout.h"
#include "kernels/screen/forecast.h"
#include "tests/kernels/screen/heads.h"
#include "tests/kernels/screen/rig.h"

#ifdef WARPLINE_CUDA
#include "kernels/screen/cuda.h"
#endif

namespace warpline::kernels::screen {
namespace {

constexpr int kTokens = 20011;
constexpr int kWidth = 136;

class Cases : public OnEachBackend {
 protected:
  Matrix Weights(int tokens = kTokens, int width = kWidth) {
    return random_.Gaussian(tokens, width, 3 / std::sqrt(width));
  }
  Launch Rows(int rows, const RowParams& options, int width = kWidth) {
    return {random_.Gaussian(rows, width), options};
  }
  static Rig RigOf(const Matrix& weights) { return {GetParam(), DType::kBF16, weights}; }

  static void ExpectScreened(Rig& rig, const Launch& launch, int most_candidates) {
    const Comparison comparison = rig.ExpectSame(launch);
    EXPECT_FALSE(comparison.fell_back());
    EXPECT_LE(comparison.most_candidates(), most_candidates);
  }

  Random random_{7};
};

TEST_P(Cases, ServesEachKindOfRowWithFewCandidates) {
  Rig rig = RigOf(Weights());
  const auto processed = LogprobsMode::kProcessed;
  ExpectScreened(rig, Rows(3, {.temperature = 0}), 10);
  ExpectScreened(rig, Rows(3, {.top_k = 50, .top_p = 0.9F, .temperature = 0.7F}), 110);
  ExpectScreened(rig, Rows(3, {.min_p = 0.1F}), 150);
  ExpectScreened(rig, Rows(3, {.top_k = 5000, .min_p = 0.1F}), 150);
  ExpectScreened(rig, Rows(3, {.top_k = 20, .top_logprobs = 32, .mode = processed}), 60);
  ExpectScreened(rig, Rows(3, {.top_k = 20, .task = RowTask::kScore, .mode = processed}), 60);
  ExpectScreened(rig, Rows(3, {.task = RowTask::kTop, .list_size = 10}), 40);

  Launch transformed = Rows(3, {.top_k = 20});
  transformed.bias = random_.Gaussian(1, kTokens, 5).values;
  transformed.scale = 2;
  transformed.cap = 30;
  ExpectScreened(rig, transformed, 60);
}

TEST_P(Cases, ServesTheLargestTopKOfTheLargestVocabulary) {
  Rig rig(GetParam(), DType::kF16, Weights(kMaxVocabulary, 8), kMaxVocabulary);
  ExpectScreened(rig, Rows(2, {.top_k = kMaxScreenedTopK}, 8), 2 * kMaxScreenedTopK);
  ExpectScreened(rig, Rows(2, {.task = RowTask::kTop, .list_size = kMaxListSize}, 8),
                 2 * kMaxListSize);
  ExpectScreened(rig, Rows(kMaxScreenedRows, {.top_k = 5}, 8), 30);
}

// The sanitizers run this one on a GPU.
TEST_P(Cases, ServesEveryBatchSizeWithMasksAndEdits) {
  constexpr int kWide = 1352;
  constexpr int kFew = 1203;
  Rig rig = RigOf(Weights(kFew, kWide));
  for (const auto& [rows, bits] : {std::pair{1, 6}, {5, 7}, {16, 6}, {17, 8}, {33, 7}, {64, 8}}) {
    Launch launch = Rows(rows, {.top_k = 8, .repetition_penalty = 2}, kWide);
    launch.Allow(0, kFew, random_.Tokens(kFew, kFew));
    launch.Edit(rows - 1, {{.token = 3, .bias = 50}, {.token = kFew - 1, .repeated = 1}});
    launch.bias = random_.Gaussian(1, kFew).values;
    launch.bits = bits;
    ExpectScreened(rig, launch, bits == kCodeBits ? 50 : 400);
  }
}

TEST_P(Cases, ServesTheWidestHead) {
  Rig rig = RigOf(Weights(300, kMaxScreenedWidth));
  ExpectScreened(rig, Rows(2, {.top_k = 2}, kMaxScreenedWidth), 200);
}

TEST_P(Cases, TheLargestCodesDoNotOverflowTheirSum) {
  Matrix weights(300, kMaxScreenedWidth);
  std::ranges::fill(weights[299], 1);
  Launch launch(Matrix(1, kMaxScreenedWidth), {.top_k = 1});
  std::ranges::fill(launch.hidden.values, 1);
  Rig rig = RigOf(weights);
  ExpectScreened(rig, launch, 1);
}

TEST_P(Cases, AMaskOfAHandfulLeavesOnlyThose) {
  Rig rig = RigOf(Weights());
  Launch launch = Rows(2, {.top_k = 50});
  launch.Allow(0, kTokens, {0, 77, 78, kTokens - 1});
  launch.Allow(1, kTokens, {});
  launch.cap = 5;
  const Comparison comparison = rig.ExpectSame(launch);
  EXPECT_FALSE(comparison.fell_back());
  EXPECT_EQ(comparison.reports[0].candidates, 4);
  EXPECT_EQ(comparison.reports[1].candidates, 0);
  EXPECT_EQ(comparison.results[1].status, RowStatus::kNoMass);
}

TEST_P(Cases, PenaltiesOnThousandsOfTokensLeaveFewCandidates) {
  Rig rig = RigOf(Weights());
  Launch launch = Rows(1, {.top_k = 20, .repetition_penalty = 3, .presence_penalty = 1});
  std::vector<TokenEdit> edits;
  for (const int token : random_.Tokens(kTokens, kTokens)) edits.push_back({token, 0, 1, 1});
  launch.Edit(0, edits);
  ExpectScreened(rig, launch, 60);
}

// GPT-2 has huge hidden values in columns where all tokens have nearly the same weight.
TEST_P(Cases, HugeColumnsLeaveFewCandidates) {
  Matrix weights = Weights();
  Launch launch = Rows(4, {.top_k = 20});
  for (int token = 0; token < kTokens; ++token) {
    weights[token][5] = 0.25F + weights[token][5] / 100;
    weights[token][9] *= 1000;
  }
  for (int row = 0; row < 4; ++row) {
    launch.hidden[row][5] = 300;
    launch.hidden[row][9] /= 1000;
  }
  Rig rig = RigOf(weights);
  ExpectScreened(rig, launch, 70);
}

TEST_P(Cases, ServesASparseHeadWithAnyBits) {
  const Scene scene =
      Sparse({.dtype = DType::kBF16, .tokens = 3000, .width = 512, .rows = 4}, random_);
  Rig rig = RigOf(scene.weights);
  Launch launch(scene.hidden, {.top_k = 2});
  for (const int bits : kEachBits) {
    launch.bits = bits;
    ExpectScreened(rig, launch, 700);
  }
}

TEST_P(Cases, TheForecastOfCandidatesIsRightWithinTwofold) {
  constexpr int kWide = 512;
  Rig rig = RigOf(Weights(kTokens, kWide));
  Launch launch = Rows(8, {.top_k = 10}, kWide);
  for (const int bits : kEachBits) {
    launch.bits = bits;
    double found = 0;
    for (const ScreenReport& report : rig.ExpectSame(launch).reports) found += report.candidates;
    const double expected =
        ExpectedCandidates({.tokens = kTokens, .width = kWide}, launch.params, bits);
    EXPECT_NEAR(std::log2(found / expected), 0, 1) << bits << " bits";
  }
}

TEST_P(Cases, ABannedTokenThatIsNotFiniteStillMakesItsRowBad) {
  Matrix weights = Weights();
  weights[4000][0] = INFINITY;
  Launch launch = Rows(3, {.top_k = 1});
  for (int row = 0; row < 3; ++row) {
    launch.hidden[row][0] = row - 1;
    launch.Allow(row, kTokens, {1, 2});
  }
  const Comparison comparison = RigOf(weights).ExpectSame(launch);
  EXPECT_FALSE(comparison.fell_back());
  EXPECT_EQ(comparison.results[0].status, RowStatus::kOk);
  EXPECT_EQ(comparison.results[1].status, RowStatus::kNan);
  EXPECT_EQ(comparison.results[2].status, RowStatus::kInfinite);
}

TEST_P(Cases, FallsBackForARowThatNeedsEveryLogit) {
  Rig rig = RigOf(Weights());
  for (const RowParams& options :
       {RowParams{.top_p = 0.9F}, RowParams{.top_k = 2000},
        RowParams{.top_k = 5, .top_logprobs = 0}, RowParams{.top_k = 5, .task = RowTask::kScore}}) {
    EXPECT_FALSE(ScreenServes(options));
    Launch launch = Rows(3, {.top_k = 5});
    launch.params[1] = options;
    EXPECT_EQ(rig.ExpectSame(launch).reports[1].fell_back, 1);
  }
}

TEST_P(Cases, FallsBackForAHiddenRowThatIsNotFiniteOrTiesEveryToken) {
  Rig rig = RigOf(Weights());
  for (const float value : {NAN, INFINITY, 3e38F, 0.0F}) {
    Launch launch = Rows(3, {.top_k = 5});
    std::ranges::fill(launch.hidden[2], value);
    EXPECT_EQ(rig.ExpectSame(launch).reports[2].fell_back, 1) << value;
  }
}

// The last token's codes promise a sum that it does not have, so the bar made from them is too high
// for the token that is really the best. A CPU makes its bar from the sum itself.
TEST_P(Cases, FallsBackWhenAGuessProvesWrongOnAGpu) {
  Scene scene = LeaningWeightErrors(
      {.dtype = DType::kBF16, .tokens = 3000, .width = 512, .rows = kMaxScreenedRows}, random_);
  for (int k = 1; k < 512; ++k) {
    scene.weights[2999][k] *= 0.55F / 0.49F;
    scene.weights[2998][k] *= 0.6F / 0.45F;
  }
  // With many candidates in each of a row's blocks, a GPU checks its guesses before it scores the
  // rest.
  for (const int copies : {0, 40}) {
    for (int i = 0; i < copies; ++i) {
      std::ranges::copy(scene.weights[2999], scene.weights[i * kSegmentTokens + 1].begin());
    }
    const Comparison comparison = RigOf(scene.weights).ExpectSame({scene.hidden, {.top_k = 1}});
    EXPECT_EQ(comparison.fell_back(), GetParam() == Backend::kCuda);
    EXPECT_EQ(comparison.results[0].token, 2998);
  }
}

// The later ones pass a CPU's trial, and it then multiplies only the tokens after that in full.
TEST_P(Cases, FallsBackForTiesAmongEarlyOrLateTokens) {
  for (const int first : {0, kTokens / 2 + 1000}) {
    Matrix weights = Weights();
    Launch launch = Rows(3, {.top_k = 5, .top_logprobs = 5, .mode = LogprobsMode::kProcessed});
    for (int token = first; token < first + 8000; ++token) {
      std::ranges::copy(launch.hidden[1], weights[token].begin());
    }
    launch.Edit(0, {{.token = 9, .bias = 40}, {.token = kTokens - 9, .bias = 40}});
    EXPECT_TRUE(RigOf(weights).ExpectSame(launch).fell_back());
  }
}

// A GPU draws from up to 128 kept tokens itself, picks those out of up to 1,024, and leaves more to
// the sampler. The sanitizers run this one too.
TEST_P(Cases, DrawsFromAnyNumberOfSurvivors) {
  Matrix weights = Weights(kTokens, 24);
  for (int token = 0; token < 600; ++token) {
    std::ranges::copy(weights[token % 200], weights[kTokens - 1 - token].begin());
  }
  Rig rig = RigOf(weights);
  for (const RowParams& options : {RowParams{.top_k = 100, .top_p = 0.8F}, RowParams{.top_k = 120},
                                   RowParams{.top_k = 129}, RowParams{.top_k = 300, .min_p = 0.5F},
                                   RowParams{.min_p = 0.02F}, RowParams{.min_p = 0.007F}}) {
    for (const int rows : {1, 2}) {
      Launch launch = Rows(rows, options, 24);
      launch.params[0].temperature = options.min_p > 0 ? 1 : 50;
      launch.bits = 6;
      launch.steps = 3;
      EXPECT_FALSE(rig.ExpectSame(launch).fell_back());
    }
  }
}

// With so many tokens, each block of a GPU's dense path has several tiles.
TEST_P(Cases, FallsBackOnALargeHead) {
  Rig rig = RigOf(Weights(100003, 72));
  for (const int rows : {1, kMaxScreenedRows}) {
    EXPECT_TRUE(rig.ExpectSame(Rows(rows, {.top_p = 0.9F}, 72)).fell_back());
    ExpectScreened(rig, Rows(rows, {.top_k = 5}, 72), 30);
  }
}

// Here a GPU writes short bounds, and then finds that the last row needs the sampler. The
// sanitizers run this one too.
TEST_P(Cases, DrawsForALargeLaunchInWhichOneRowKeepsManyTokens) {
  constexpr int kMany = 40001;
  Matrix weights = Weights(kMany, 24);
  for (int token = 0; token < kMany; ++token) weights[token][0] = -10;
  Rig rig = RigOf(weights);
  Launch launch = Rows(kMaxScreenedRows, {.top_k = 20}, 24);
  ASSERT_TRUE(WantsShortBounds({.tokens = kMany}, launch.params));
  ExpectScreened(rig, launch, 150);
  launch.params.back() = {.min_p = 0.01F};
  launch.Edit(0, {{.token = 5, .bias = 9}, {.token = kMany - 1, .bias = 9}});
  for (int k = 0; k < 24; ++k) launch.hidden[kMaxScreenedRows - 1][k] = 0.8F;
  const Comparison comparison = rig.ExpectSame(launch);
  EXPECT_FALSE(comparison.fell_back());
  EXPECT_GT(comparison.reports.back().candidates, 200);
}

TEST_P(Cases, TheScreenDoesNotDependOnHowItsBuildingIsCut) {
  const Matrix weights = Weights(1001, 72);
  EXPECT_EQ(Rig(GetParam(), DType::kF16, weights, 1001).ScreenContents(),
            Rig(GetParam(), DType::kF16, weights, 7).ScreenContents());
}

WARPLINE_ON_EACH_BACKEND(Cases);

TEST(GpuScreen, ReadsFewerBitsWhereFewTokensMatter) {
  const auto bits = [](int rows, const RowParams& options) {
    return QuickestBits({.tokens = 128256, .width = 4096}, std::vector(rows, options));
  };
  EXPECT_EQ(bits(1, {.temperature = 0}), 6);
  EXPECT_EQ(bits(1, {.top_k = 50}), 7);
  EXPECT_EQ(bits(16, {.top_k = 50}), 8);
  EXPECT_EQ(bits(0, {}), 8);
}

#ifdef WARPLINE_CUDA
TEST(GpuScreen, LeavesLargeBatchesAndSmallHeadsToTheDensePath) {
  const auto pays = [](int64_t tokens, int64_t width, int rows, int k) {
    return CudaScreen::Pays({.tokens = tokens, .width = width},
                            std::vector(rows, RowParams{.top_k = k}));
  };
  EXPECT_TRUE(pays(151936, 1024, 16, 50));
  EXPECT_TRUE(pays(128256, 4096, 1, kMaxScreenedTopK));
  EXPECT_TRUE(pays(49152, 2048, 1, 50));
  EXPECT_FALSE(pays(128256, 4096, kMaxScreenedRows, 20));
  EXPECT_FALSE(pays(128256, 4096, 16, kMaxScreenedTopK));
  EXPECT_FALSE(pays(65536, 1024, 16, 50));
  EXPECT_FALSE(pays(128256, 4096, kMaxScreenedRows + 1, 1));
  EXPECT_FALSE(pays(50257, 768, 1, 1));
}

// Only on a head that pays does a block limit how many of its candidates it checks.
TEST(GpuScreen, ChecksAFewOfManyTiedGuesses) {
  WARPLINE_NEEDS_GPU();
  Random random(9);
  Matrix weights = random.Gaussian(49152, 2048, 0.05F);
  Matrix hidden = random.Gaussian(2, 2048);
  // Two whole segments of one block tie for the first row, and thousands of tokens for the second.
  for (int token = 0; token < weights.rows; ++token) {
    const int row = token / kSegmentTokens % 896 == 0 ? 0 : token / kSegmentTokens % 8 == 1 ? 1 : 2;
    for (int k = 0; k < weights.width && row < 2; ++k) weights[token][k] = hidden[row][k] / 128;
  }
  Rig rig(Backend::kCuda, DType::kBF16, weights, weights.rows);
  const auto launch = [&](int row) {
    Launch one(Matrix(1, weights.width), {.top_k = 2});
    std::ranges::copy(hidden[row], one.hidden.values.begin());
    one.bits = 6;
    return one;
  };
  EXPECT_FALSE(rig.ExpectSame(launch(0)).fell_back());
  EXPECT_TRUE(rig.ExpectSame(launch(1)).fell_back());

  rig.ChangeNorms([](TokenNorms& norms) { norms.step += 128; });  // Doubles every guess.
  const Comparison misled = rig.Compare(launch(0));
  EXPECT_TRUE(misled.fell_back());
  EXPECT_EQ(misled.wrong_answers, 0);
}
#endif

TEST(GpuScreen, TheFirstPlanesHoldTheFirstBits) {
  std::mt19937 engine(1);
  for (int trial = 0; trial < 300; ++trial) {
    const int bits = kEachBits[trial % kBitChoices];
    Words codes;
    std::ranges::generate(codes, std::ref(engine));
    Words planes = Pack(codes);
    std::fill(planes.begin() + bits, planes.end(), 0);
    for (uint32_t& word : codes) word &= (256U - CodesAlike(bits)) * 0x01010101;
    EXPECT_EQ(Unpack(planes), codes);
  }
}

TEST(CpuScreen, PaysOnlyForAFewRowsThatItServesOnALargeHead) {
  const auto pays = [](int64_t tokens, int64_t width, const std::vector<RowParams>& rows,
                       int threads = 2) {
    return ScreenPaysOnCpu({.tokens = tokens, .width = width}, rows, threads);
  };
  const RowParams usual = {.top_k = 50};
  EXPECT_TRUE(pays(32000, 4096, {usual, {.temperature = 0}, {.top_k = 5000, .min_p = 0.1F}}));
  EXPECT_FALSE(pays(32000, 4096, {usual, {.top_p = 0.9F}}));
  EXPECT_FALSE(pays(32000, 4096, {{.top_k = 1000}}));
  EXPECT_FALSE(pays(32000, 4096, std::vector(16, usual)));
  EXPECT_FALSE(pays(32000, 4095, {usual}));
  EXPECT_FALSE(pays(4000, 256, {usual}));
  EXPECT_TRUE(pays(151936, 1024, {usual}, /*threads=*/16));
  EXPECT_FALSE(pays(151936, 1024, {usual, usual}, /*threads=*/16));
}

TEST(CpuScreen, WorksOnEveryInstructionSet) {
  Random random(3);
  const Matrix weights = random.Gaussian(700, 4200);
  const Launch launch(random.Gaussian(7, 4200), {.top_k = 3});
  Rig rig(Backend::kCpu, DType::kBF16, weights);
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    const Comparison comparison = rig.ExpectSame(launch);
    EXPECT_FALSE(comparison.fell_back()) << hwy::TargetName(target);
    EXPECT_LE(comparison.most_candidates(), 50) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace warpline::kernels::screen
