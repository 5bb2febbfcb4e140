// `warpline verify` is only worth running if it notices a wrong answer.
#include "client/cli/reference.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "client/cli/synthetic.h"
#include "tensor/half.h"

namespace warpline::cli {
namespace {

using testing::HasSubstr;

TEST(CheckDraws, AcceptsFairDrawsAndNoOthers) {
  const float row[] = {0.1F, 0.3F, 0.4F, 0.1F, 0.1F};
  const auto check = [&](std::discrete_distribution<int64_t> token) {
    std::mt19937 random(1);
    std::vector<std::vector<int64_t>> draws(256);
    for (auto& tokens : draws) tokens = {token(random)};
    return CheckDraws({DType::kF32, 1, 5, row}, {3}, draws).status().ToString();
  };
  EXPECT_EQ(check({1, 3, 4}), "OK");
  EXPECT_THAT(check({0, 0, 1}), HasSubstr(": likely tokens are drawn too often"));
  EXPECT_THAT(check({1, 1, 0}), HasSubstr("unlikely tokens are drawn too often"));
  EXPECT_THAT(check({0, 3, 4, 1}), HasSubstr("token 3 is not in the top 3"));
}

TEST(CheckScores, NoticesAWrongLogProbabilityOrEntropy) {
  const Logits logits = {{std::log(1.0), std::log(3.0)}};
  const auto passes = [&](float logprob, float entropy) {
    return CheckScores(logits, {1}, {.logprobs = {logprob}, .entropy = {entropy}}).ok();
  };
  EXPECT_TRUE(passes(-0.28768F, 0.56234F));
  EXPECT_FALSE(passes(-0.29F, 0.56234F));
  EXPECT_FALSE(passes(-0.28768F, 0.565F));
  EXPECT_FALSE(passes(NAN, 0.56234F));
}

TEST(CheckTop, AcceptsOnlyTheBestInOrder) {
  const auto passes = [](std::vector<int32_t> ids, std::vector<float> scores) {
    return CheckTop({{1, 4, 2, 3}}, 2, {std::move(ids), std::move(scores)}).ok();
  };
  EXPECT_TRUE(passes({1, 3}, {4, 3}));
  EXPECT_FALSE(passes({3, 1}, {3, 4}));
  EXPECT_FALSE(passes({1, 2}, {4, 2}));
  EXPECT_FALSE(passes({1, 1}, {4, 4}));
  EXPECT_FALSE(passes({1, 3}, {4, 3.01F}));
  EXPECT_FALSE(passes({1, -1}, {4, -INFINITY}));
}

TEST(CheckGemm, NoticesAnyOneWrongElement) {
  constexpr int kM = 5;
  constexpr int kN = 100;
  constexpr int kK = 24;
  const Matrix a = RandomActivations(DType::kF16, kM, kK);
  const Matrix b = *Matrix::Read(RandomWeights(kN, kK), 0, kN);
  const auto at = [](const Matrix& matrix, int index) {
    return F16ToFloat(static_cast<const uint16_t*>(matrix.view().data)[index]);
  };
  std::vector<uint16_t> c(kM * kN);
  for (int i = 0; i < kM * kN; ++i) {
    float sum = 0;
    for (int k = 0; k < kK; ++k) sum += at(a, i / kN * kK + k) * at(b, i % kN * kK + k);
    c[i] = FloatToF16(sum);
  }
  const auto passes = [&] {
    return CheckGemm(a.view(), b.view(), {DType::kF16, kM, kN, c.data()}).ok();
  };
  ASSERT_TRUE(passes());
  for (uint16_t& element : c) {
    const uint16_t right = element;
    for (const float wrong : {F16ToFloat(right) + 0.1F, NAN, INFINITY}) {
      element = FloatToF16(wrong);
      ASSERT_FALSE(passes()) << "element " << &element - c.data() << " as " << wrong;
    }
    element = right;
  }
}

}  // namespace
}  // namespace warpline::cli
