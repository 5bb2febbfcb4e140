// Small rows with known answers. Each is also set at the start and at the far end of a real
// vocabulary.
#include <gmock/gmock.h>

#include <cfloat>
#include <cmath>

#include "tests/kernels/sampling/fixture.h"
#include "tests/kernels/sampling/reference.h"

namespace warpline::kernels {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using Values = std::vector<float>;

constexpr InputKind kProbs = InputKind::kProbs;
constexpr InputKind kLogits = InputKind::kLogits;
constexpr float kInf = INFINITY;

Values P() { return {0.5, 0.25, 0.125, 0.125}; }

// Where the listed tokens lie in a row that is otherwise massless.
struct Place {
  Values Spread(InputKind kind, const Values& listed) const {
    Values row(vocabulary, kind == kProbs ? 0 : -kInf);
    std::ranges::copy(listed, row.begin() + first);
    return row;
  }

  int32_t vocabulary;
  int32_t first;
};

std::vector<Place> Places(size_t listed) {
  const auto n = static_cast<int32_t>(listed);
  return {{n, 0}, {128256, 0}, {50257, 50257 - n}};
}

struct Case {
  InputKind kind = kProbs;
  Values values;
  RowParams params;
  std::vector<TokenEdit> edits;
  std::vector<int32_t> allowed;

  void AddTo(Batch& batch, const Place& place) const {
    batch.kind = kind;
    batch.Add(place.Spread(kind, values), params);
    if (params.top_k >= place.vocabulary) batch.params.back().top_k = 0;
    std::vector<TokenEdit> moved_edits = edits;
    for (TokenEdit& edit : moved_edits) edit.token += place.first;
    batch.Edit(moved_edits);
    std::vector<int32_t> moved_allowed = allowed;
    for (int32_t& token : moved_allowed) token += place.first;
    if (!allowed.empty()) batch.Allow(moved_allowed);
  }
};

class SamplingCases : public BackendTest {
 protected:
  // The first words are evenly spaced, so shares are exact but for the tokens that top-p redraws.
  static void ExpectShares(const Case& row, const std::vector<double>& shares) {
    for (const Place& place : Places(row.values.size())) {
      SCOPED_TRACE(place.vocabulary);
      const int draws = place.vocabulary < 100 ? 8192 : 128;
      Batch batch;
      row.AddTo(batch, place);
      batch.params.resize(draws, batch.params[0]);
      for (int i = 0; i < draws; ++i) ForceFirstWord(~0ULL / (draws - 1) * i, batch.params[i]);
      std::vector<double> seen(shares.size());
      for (const int32_t token : Sample(batch).tokens()) seen.at(token - place.first) += 1;
      const double slack = row.params.top_p < 1 ? std::sqrt(draws) : 2;
      for (size_t i = 0; i < shares.size(); ++i) {
        EXPECT_NEAR(seen[i], shares[i] * draws, shares[i] == 0 ? 0 : slack) << "token " << i;
      }
    }
  }

  // The row sits between two good ones, which it must leave alone.
  static void ExpectBad(const Case& row, RowStatus status) {
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      for (const Place& place : Places(row.values.size())) {
        Case good = {row.kind, Values(row.values.size(), row.kind == kProbs ? 0 : -kInf)};
        good.values[1] = 1;
        Batch batch = {.dtype = dtype};
        for (const Case& each : {good, row, good}) each.AddTo(batch, place);
        const Outputs outputs = Sample(batch);
        EXPECT_THAT(outputs.tokens(), ElementsAre(place.first + 1, -1, place.first + 1));
        EXPECT_EQ(outputs.results[1].status, status);
        EXPECT_EQ(outputs.results[2].status, RowStatus::kOk);
      }
    }
  }
};

TEST_P(SamplingCases, NoOptionsDrawFromEverything) {
  ExpectShares({kProbs, P()}, {0.5, 0.25, 0.125, 0.125});
  ExpectShares({kProbs, {30, 10}}, {0.75, 0.25});
}

TEST_P(SamplingCases, AMasslessTokenIsNeverDrawnEvenByTheExtremeWords) {
  ExpectShares({kProbs, {0, 1}}, {0, 1});
  ExpectShares({kProbs, {-0.0F, 1, 0}}, {0, 1, 0});
  ExpectShares({kProbs, {0, 1, 0}, {.top_k = 1 << 15}}, {0, 1, 0});
  ExpectShares({kLogits, {-kInf, -kInf, -kInf, -kInf, -kInf, 3}, {.top_k = 50}},
               {0, 0, 0, 0, 0, 1});
}

TEST_P(SamplingCases, TopKKeepsExactlyKAndPrefersLowIds) {
  ExpectShares({kProbs, {0.4, 0.3, 0.3}, {.top_k = 2}}, {4.0 / 7, 3.0 / 7, 0});
  ExpectShares({kProbs, P(), {.top_k = 1}}, {1, 0, 0, 0});
  ExpectShares({kProbs, P(), {.top_k = 2}}, {2.0 / 3, 1.0 / 3, 0, 0});
  ExpectShares({kProbs, P(), {.top_k = 4}}, {0.5, 0.25, 0.125, 0.125});
  ExpectShares({kLogits, {-0.0F, 0.0F, -0.0F}, {.top_k = 1}}, {1, 0, 0});
}

TEST_P(SamplingCases, TopPKeepsATokenWhileTheMassBeforeItIsBelowP) {
  ExpectShares({kProbs, P(), {.top_p = 0.6}}, {2.0 / 3, 1.0 / 3, 0, 0});
  ExpectShares({kProbs, P(), {.top_p = 0.5}}, {1, 0, 0, 0});
  ExpectShares({kProbs, P(), {.top_p = std::nextafter(0.5F, 1.0F)}}, {2.0 / 3, 1.0 / 3, 0, 0});
  ExpectShares({kProbs, P(), {.top_p = 0.8}}, {4.0 / 7, 2.0 / 7, 1.0 / 7, 0});
  ExpectShares({kProbs, {1, 2, 2}, {.top_p = 0}}, {0, 1, 0});
  ExpectShares({kProbs, {1, 2, 2}, {.top_p = FLT_TRUE_MIN}}, {0, 1, 0});
}

TEST_P(SamplingCases, TopPRenormalisesWhatTheOtherFiltersLeave) {
  ExpectShares({kProbs, P(), {.top_k = 2, .top_p = 0.6}}, {1, 0, 0, 0});
  ExpectShares({kProbs, P(), {.top_p = 0.6, .min_p = 0.5}}, {1, 0, 0, 0});
}

TEST_P(SamplingCases, MinPKeepsTheTokensAtItsBoundary) {
  ExpectShares({kProbs, P(), {.min_p = 0.5}}, {2.0 / 3, 1.0 / 3, 0, 0});
  ExpectShares({kProbs, {3, 1, 3}, {.min_p = 1}}, {0.5, 0, 0.5});
  ExpectShares({kLogits, {3, 2.99, 3}, {.min_p = 1}}, {0.5, 0, 0.5});
  ExpectShares({kLogits, {0, 2, 4}, {.min_p = 0.3, .temperature = 2}}, {0, 0.269, 0.731});
}

TEST_P(SamplingCases, ProbabilitiesMayHaveAnyScale) {
  ExpectShares({kProbs, {FLT_TRUE_MIN, 3 * FLT_TRUE_MIN}}, {0.25, 0.75});
  ExpectShares({kProbs, {FLT_MAX, FLT_MAX, FLT_MAX / 2}}, {0.4, 0.4, 0.2});
}

TEST_P(SamplingCases, AnyTemperatureWorks) {
  ExpectShares({kLogits, {-kInf, 1, 2}, {.temperature = 0}}, {0, 0, 1});
  ExpectShares({kLogits, {-kInf, 1, 2}}, {0, 0.269, 0.731});
  ExpectShares({kLogits, {2, 1, 2}, {.temperature = 0}}, {1, 0, 0});
  ExpectShares({kLogits, {2, 1, 2}, {.temperature = FLT_TRUE_MIN}}, {0.5, 0, 0.5});
  ExpectShares({kLogits, {0, FLT_TRUE_MIN}, {.temperature = FLT_TRUE_MIN}}, {0.269, 0.731});
  ExpectShares({kLogits, {0, FLT_MAX, -kInf}, {.temperature = FLT_MAX}}, {0.269, 0.731, 0});
  ExpectShares({kLogits, {-FLT_MAX, FLT_MAX}, {.temperature = 0.1}}, {0, 1});
}

TEST_P(SamplingCases, MaskAndBiasComeBeforeTheFilters) {
  ExpectShares({kLogits, {9, 1, 2, 0}, {.top_k = 2}, {}, {1, 2, 3}}, {0, 0.269, 0.731, 0});
  ExpectShares({kLogits, {9, 1, 0}, {}, {{0, -kInf}, {2, 2}}}, {0, 0.269, 0.731});
  ExpectShares({kLogits, {0, 0}, {}, {{0, FLT_MAX}}, {1}}, {0, 1});
}

TEST_P(SamplingCases, PenaltiesApplyInOrder) {
  // (5 + 1) / 2 - 2 * 0.5 - 1 = 1. A token of the prompt alone is only scaled: -1 * 2.
  const RowParams params = {
      .repetition_penalty = 2, .frequency_penalty = 0.5, .presence_penalty = 1};
  ExpectShares({kLogits, {5, 2}, params, {{0, 1, 2, 1}}}, {0.269, 0.731});
  ExpectShares({kLogits, {-1, -1}, params, {{0, 0, 0, 1}}}, {0.269, 0.731});
}

TEST_P(SamplingCases, EditsSaturate) {
  ExpectShares({kLogits, {FLT_MAX, FLT_MAX}, {}, {{0, FLT_MAX}}}, {0.5, 0.5});
  ExpectShares({kLogits, {-FLT_MAX, -kInf}, {.frequency_penalty = FLT_MAX}, {{0, 0, 9, 1}}},
               {1, 0});
}

TEST_P(SamplingCases, BadRowsAreNamedAndAlone) {
  ExpectBad({kProbs, Values(10, NAN)}, RowStatus::kNan);
  ExpectBad({kProbs, {kInf, -1, -NAN}, {.top_k = 1}}, RowStatus::kNan);
  ExpectBad({kProbs, {1, -1, kInf}}, RowStatus::kInfinite);
  ExpectBad({kProbs, {1, 1, -1e-7}, {.top_k = 1}}, RowStatus::kNegative);
  ExpectBad({kProbs, {1, -kInf}}, RowStatus::kNegative);
  ExpectBad({kProbs, {0, -0.0F}}, RowStatus::kNoMass);
  ExpectBad({kLogits, {1, kInf}, {.temperature = 0}}, RowStatus::kInfinite);
  ExpectBad({kLogits, {-kInf, -kInf}, {.top_logprobs = 1}}, RowStatus::kNoMass);
}

TEST_P(SamplingCases, AMaskHidesNoFaultAndCanLeaveNoMass) {
  ExpectBad({kLogits, {NAN, 1}, {}, {}, {1}}, RowStatus::kNan);
  ExpectBad({kLogits, {kInf, 1}, {}, {{0, -kInf}}}, RowStatus::kInfinite);
  ExpectBad({kLogits, {1, -kInf}, {}, {}, {1}}, RowStatus::kNoMass);
}

TEST_P(SamplingCases, LogprobsIgnoreTheOptionsAndLeaveOutMasslessTokens) {
  for (const Place& place : Places(4)) {
    Batch batch;
    Case{kLogits, {1, -kInf, 2, -200}, {.top_logprobs = 4, .temperature = 0.5}, {}, {0}}.AddTo(
        batch, place);
    const Outputs outputs = Sample(batch);
    EXPECT_EQ(outputs.results[0].token, place.first);
    EXPECT_NEAR(outputs.results[0].logprob, -1.3132617, 1e-6);
    const auto is = [](int32_t token, float logprob) {
      return ::testing::FieldsAre(token, ::testing::FloatNear(logprob, 1e-4));
    };
    EXPECT_THAT(
        std::vector(outputs.top.begin(), outputs.top.begin() + 5),
        ElementsAre(is(place.first + 2, -0.31326), is(place.first, -1.31326),
                    is(place.first + 3, -202.31326), is(-1, -kInf), is(kUnwritten, kUnwritten)));
  }
}

TEST_P(SamplingCases, AUniformRowGivesOneTokenAtEveryBatchSize) {
  std::vector<int32_t> tokens;
  for (const int rows : {1, 7, 8, 256}) {
    Batch batch;
    batch.Add(Values(128256, 1.0F / 128256), {.seed = 11, .top_k = 3});
    batch.params.resize(rows, batch.params[0]);
    std::ranges::copy(Sample(batch).tokens(), std::back_inserter(tokens));
  }
  EXPECT_THAT(tokens, Each(tokens[0]));
  EXPECT_THAT(tokens[0], ::testing::AnyOf(0, 1, 2));
}

TEST_P(SamplingCases, ZeroRowsAreFine) {
  EXPECT_THAT(Sample({.vocabulary = 5}).tokens(), ElementsAre());
}

WARPLINE_ON_BOTH_BACKENDS(SamplingCases);

}  // namespace
}  // namespace warpline::kernels
