// Random options on heads that are made to break a bound. The dense path is the reference.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/screen/forecast.h"
#include "tensor/half.h"
#include "tests/kernels/screen/heads.h"
#include "tests/kernels/screen/rig.h"

namespace warpline::kernels::screen {
namespace {

RowParams RandomOptions(int tokens, bool only_token, Random& random) {
  RowParams row = {.seed = static_cast<uint64_t>(random.Below(1000)),
                   .top_k = std::min(random.Pick({0, 1, 2, 5, 20, 50, 2000}), tokens - 1),
                   .top_p = random.Pick({1.0F, 1.0F, 0.9F, 0.3F, 0.0F}),
                   .min_p = random.Pick({0.0F, 0.0F, 0.02F, 0.3F, 1.0F}),
                   .top_logprobs = random.Pick({-1, 0, 5, 32}),
                   .temperature = random.Pick({1.0F, 1.0F, 0.7F, 2.0F, 0.0F, 1e-42F}),
                   .repetition_penalty = random.Pick({1.0F, 1.3F, 0.5F}),
                   .frequency_penalty = random.Pick({0.0F, 0.7F, -1.0F}),
                   .presence_penalty = random.Pick({0.0F, 2.0F, -2.0F}),
                   .task = random.Pick({RowTask::kDraw, RowTask::kDraw, RowTask::kScore}),
                   .token = random.Below(tokens),
                   .mode = LogprobsMode::kProcessed,
                   .list_size = random.Pick({-1, 0, 64})};
  if (!ScreenServes(row)) row.min_p = 0.1F;
  if (only_token) {
    row.task = RowTask::kDraw;
    row.top_logprobs = row.list_size = -1;
  } else if (random.OneIn(5)) {
    row.task = RowTask::kTop;
    row.top_logprobs = -1;
    row.list_size = random.Pick({1, 10, 70});
  }
  return row;
}

// If all rows want `only_tokens`, a GPU draws them without the sampler.
Launch RandomLaunch(const Matrix& hidden, int tokens, bool only_tokens, Random& random) {
  Launch launch(hidden, {});
  for (int row = 0; row < hidden.rows; ++row) {
    launch.params[row] = RandomOptions(tokens, only_tokens, random);
    if (random.OneIn(3)) {
      launch.Allow(row, tokens, random.Tokens(random.Pick({0, 1, 5, 100, tokens}), tokens));
    }
    if (!random.OneIn(3)) continue;
    std::vector<TokenEdit> edits;
    for (const int token : random.Tokens(random.Pick({1, 30, 2000}), tokens)) {
      const float bias = random.OneIn(100) ? random.Pick({20.0F, 3e38F, -3e38F}) : random.Normal();
      edits.push_back(
          {token, random.OneIn(10) ? -INFINITY : bias, random.Below(3), random.Below(2)});
    }
    launch.Edit(row, edits);
  }
  if (random.OneIn(2)) launch.bias = random.Gaussian(1, tokens, random.Pick({1.0F, 1e6F})).values;
  launch.scale = random.Pick({1.0F, 1.0F, 1.0F, 0.125F, 1.7F, 1e-40F, 4e37F});
  launch.cap = random.Pick({0.0F, 0.0F, 30.0F, 2.0F});
  launch.steps = 2;
  return launch;
}

using Property = OnEachBackend;

TEST_P(Property, EveryAnswerHasTheDenseBits) {
  constexpr int kHeads = 12;
  constexpr int kLaunches = 5;
  uint32_t seed = 0;
  for (const Family& family : Families()) {
    int screened = 0;
    for (int head = 0; head < kHeads; ++head) {
      SCOPED_TRACE(::testing::Message() << family.name << ", seed " << ++seed);
      Random random(seed);
      const Shape shape = {.dtype = random.Pick({DType::kF16, DType::kBF16}),
                           .tokens = random.Pick({1, 33, 1001, 4999, 4999, 9002, 9002}),
                           .width = random.Pick({8, 56, 136, 264}),
                           .rows = random.Pick({1, 1, 2, 3, 5, 9}),
                           .bits = kEachBits[head % kBitChoices]};
      const Scene scene = family.make(shape, random);
      Rig rig(GetParam(), shape.dtype, scene.weights);
      for (int i = 0; i < kLaunches; ++i) {
        Launch launch = RandomLaunch(scene.hidden, shape.tokens, i % 2 == 0, random);
        launch.bits = i == 0 ? 0 : shape.bits;
        const Comparison comparison = rig.ExpectSame(launch);
        if (!comparison.fell_back() && comparison.most_candidates() < shape.tokens / 2) ++screened;
      }
    }
    // The dense path would pass this test too.
    EXPECT_GE(screened, kHeads * kLaunches / 10) << family.name;
  }
}

// A GPU has a kernel for each size of batch. Here each row's answer must also be the one that it
// gets alone, whatever its neighbours ask for, and whether or not one of them falls back.
TEST_P(Property, NoRowChangesAnothersAnswer) {
  constexpr int kTokens = 40001;
  constexpr int kWidth = 136;
  Random random(5);
  Rig rig(GetParam(), DType::kBF16, random.Gaussian(kTokens, kWidth, 0.25F));
  int screened = 0;
  for (const int rows : {3, 8, 13, 30, 47, kMaxScreenedRows}) {
    Launch launch = RandomLaunch(random.Gaussian(rows, kWidth), kTokens, rows % 2 == 0, random);
    launch.scale = 1;
    launch.cap = 0;
    launch.bits = kEachBits[rows % kBitChoices];
    const Comparison together = rig.ExpectSame(launch);
    if (!together.fell_back()) ++screened;

    Launch spoilt = launch;
    spoilt.hidden[rows - 1][0] = NAN;
    const Comparison beside_bad_row = rig.ExpectSame(spoilt);
    EXPECT_TRUE(beside_bad_row.fell_back());

    const int row = random.Below(rows - 1);
    Launch alone = launch;
    alone.hidden = Matrix(1, kWidth);
    std::ranges::copy(launch.hidden[row], alone.hidden.values.begin());
    alone.params = {launch.params[row]};
    const auto bits_of = [](RowResult result) { return BitCast<std::array<int32_t, 5>>(result); };
    const auto wanted = bits_of(rig.ExpectSame(alone).results[0]);
    EXPECT_EQ(bits_of(together.results[row]), wanted);
    EXPECT_EQ(bits_of(beside_bad_row.results[row]), wanted);
  }
  EXPECT_GE(screened, 4);
}

// Only launches as large as these get short bounds. In some, every row has a small k, so that no
// other row can have the sampler mend its token.
TEST(GpuProperty, ShortBoundsChangeNoAnswer) {
  WARPLINE_NEEDS_GPU();
  uint32_t seed = 0;
  int screened = 0;
  for (const Family& family : Families()) {
    for (const int rows : {16, 29, kMaxScreenedRows}) {
      SCOPED_TRACE(::testing::Message() << family.name << ", seed " << ++seed);
      Random random(seed);
      const Shape shape = {.dtype = random.Pick({DType::kF16, DType::kBF16}),
                           .tokens = 2'400'000 / rows + 3,
                           .width = 24,
                           .rows = rows};
      const Scene scene = family.make(shape, random);
      Rig rig(Backend::kCuda, shape.dtype, scene.weights, shape.tokens);
      Launch mixed = RandomLaunch(scene.hidden, shape.tokens, /*only_tokens=*/true, random);
      for (RowParams& row : mixed.params) row.top_k = std::min(row.top_k, 50);
      Launch small_k = mixed;
      for (RowParams& row : small_k.params) row.top_k = std::max(row.top_k, 3);
      for (const Launch& launch : {mixed, small_k, Launch(scene.hidden, {.top_k = 7})}) {
        ASSERT_TRUE(WantsShortBounds({.tokens = shape.tokens}, launch.params));
        if (!rig.ExpectSame(launch).fell_back()) ++screened;
      }
    }
  }
  EXPECT_GE(screened, seed);
}

// Tensor cores drop a product's low bits, so with one giant product first and many small ones of
// the other sign, the dense sum ends up above the true one. The tokens are all alike, so the rough
// sum has no error and only the allowance for the dense sum's rounding is left.
TEST_P(Property, TheBoundCoversTheDenseSumsOwnRounding) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const int width : {16, 1024, kMaxScreenedWidth}) {
      Matrix weights(64, width);
      Matrix hidden(kMaxScreenedRows, width);
      for (int token = 0; token < weights.rows; ++token) {
        std::ranges::fill(weights[token], -0x1.fep-13F);
        weights[token][0] = 1;
      }
      for (int row = 0; row < hidden.rows; ++row) {
        std::ranges::fill(hidden[row], std::ldexp(row % 2 == 0 ? 1.0F : -1.0F, -8 - row / 4 % 8));
        hidden[row][0] = row % 4 < 2 ? 1 : -1;
      }
      // Nothing is allowed, so no bound is replaced by a dense sum.
      Launch launch(hidden, {.top_k = 1});
      for (int row = 0; row < hidden.rows; ++row) launch.Allow(row, weights.rows, {});
      Rig rig(GetParam(), dtype, weights);
      EXPECT_FALSE(rig.ExpectSame(launch).fell_back());

      rig.ChangeNorms([](TokenNorms& norms) { norms.weights = 0; });
      EXPECT_GT(rig.Compare(launch).broken_bounds, 0);
    }
  }
}

// These two show that the bound has little to spare, and that the comparison notices a wrong one.
void ExpectWrongOnceSpoilt(Backend backend, int bits, Scene (*make)(const Shape&, Random&),
                           void (*spoil)(TokenNorms&)) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    SCOPED_TRACE(::testing::Message() << bits << " bits");
    Random random(1);
    const Shape shape = {.dtype = dtype, .tokens = 3000, .width = 512, .rows = 3, .bits = bits};
    const Scene scene = make(shape, random);
    Launch launch(scene.hidden, {.top_k = 1});
    launch.bits = bits;
    Rig rig(backend, dtype, scene.weights);
    const Comparison sound = rig.ExpectSame(launch);
    EXPECT_FALSE(sound.fell_back());
    EXPECT_EQ(sound.results[0].token, shape.tokens - 1);

    rig.ChangeNorms(spoil);
    const Comparison spoilt = rig.Compare(launch);
    EXPECT_EQ(spoilt.wrong_answers, shape.rows);
    EXPECT_GT(spoilt.broken_bounds, 0);
  }
}

TEST_P(Property, HalvingTheBoundGivesWrongTokens) {
  for (const int bits : kEachBits) {
    ExpectWrongOnceSpoilt(GetParam(), bits, LeaningWeightErrors, [](TokenNorms& norms) {
      for (uint16_t* norm : {&norms.errors, &norms.codes, &norms.weights}) {
        *norm = FloatToBF16(BF16ToFloat(*norm) / 2);
      }
    });
  }
}

TEST_P(Property, IgnoringTheHiddenRowsErrorsGivesWrongTokens) {
  ExpectWrongOnceSpoilt(GetParam(), kCodeBits, LeaningHiddenErrors,
                        [](TokenNorms& norms) { norms.codes = 0; });
}

WARPLINE_ON_EACH_BACKEND(Property);

}  // namespace
}  // namespace warpline::kernels::screen
