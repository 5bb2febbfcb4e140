// Seeded random rows against the sort-based reference and against plain mathematics.
#include <gmock/gmock.h>

#include <cfloat>
#include <cmath>

#include "tests/kernels/sampling/fixture.h"
#include "tests/kernels/sampling/random_rows.h"
#include "tests/kernels/sampling/reference.h"

namespace warpline::kernels {
namespace {

constexpr InputKind kKinds[] = {InputKind::kProbs, InputKind::kLogits};
constexpr DType kDTypes[] = {DType::kF32, DType::kF32, DType::kF16, DType::kBF16};

void ExpectLogprobs(const Batch& batch, size_t row, const Outputs& outputs) {
  const std::vector<double> exact = ExactLogprobs(batch.kind, batch.row(row));
  const auto expect_near = [&](float logprob, int32_t token) {
    if (exact[token] < -FLT_MAX) return;
    EXPECT_NEAR(logprob, exact[token], 3e-6 + 2e-7 * std::abs(exact[token]));
  };
  expect_near(outputs.results[row].logprob, outputs.results[row].token);
  const std::vector<int32_t> ranked = Ranked(batch.row(row));
  for (int i = 0; i < batch.params[row].top_logprobs; ++i) {
    const bool exists = i < batch.vocabulary && exact[ranked[i]] > -INFINITY;
    ASSERT_EQ(outputs.top_of(row)[i].token, exists ? ranked[i] : -1) << "place " << i;
    if (exists) expect_near(outputs.top_of(row)[i].logprob, ranked[i]);
  }
}

class SamplingProperties : public BackendTest {
 protected:
  // Most rows get a first word on the very edge of a token's interval, where an error of one unit
  // in any sum changes the token.
  static void ExpectAgreement(uint64_t seed, int32_t vocabulary, size_t rows) {
    Random random(seed);
    Batch batch = {.kind = kKinds[seed % 2],
                   .dtype = kDTypes[seed / 2 % 4],
                   .padding = static_cast<int32_t>(random() % 2 * (random() % 40))};
    std::vector<RowResult> expected;
    for (size_t row = 0; row < rows; ++row) {
      AddRandomRow(batch, vocabulary, random);
      const ReferenceRow reference(batch, row);
      expected.push_back({-1, reference.status()});
      if (reference.status() != RowStatus::kOk) continue;
      const uint64_t edge = reference.LowestWordFor(reference.Draw(batch.params[row]));
      if (random() % 4 != 0) ForceFirstWord(edge - random() % 2, batch.params[row]);
      expected[row].token = reference.Draw(batch.params[row]);
    }
    const Outputs outputs = Sample(batch);
    for (size_t row = 0; row < rows; ++row) {
      SCOPED_TRACE(::testing::Message() << "seed " << seed << ", vocabulary " << vocabulary
                                        << ", row " << row << ", k " << batch.params[row].top_k);
      ASSERT_EQ(outputs.results[row].status, expected[row].status);
      ASSERT_EQ(outputs.results[row].token, expected[row].token);
      if (expected[row].token >= 0 && batch.params[row].top_logprobs >= 0) {
        ExpectLogprobs(batch, row, outputs);
      }
    }
  }
};

TEST_P(SamplingProperties, AgreesWithTheReferenceOnSmallVocabularies) {
  for (uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    ExpectAgreement(seed, 1 + Random(~seed)() % (2 << seed % 13), 24);
  }
}

TEST_P(SamplingProperties, AgreesWithTheReferenceOnRealVocabularies) {
  uint64_t seed = 0;
  for (const int32_t vocabulary : {32000, 50257, 128256, 151936, 262144}) {
    for (int i = 0; i < 8; ++i) ExpectAgreement(seed++, vocabulary, 800000 / vocabulary);
  }
}

TEST_P(SamplingProperties, AgreesWithTheReferenceOnTheLargestVocabulary) {
  ExpectAgreement(0, kMaxVocabulary - 1, 3);
  ExpectAgreement(1, kMaxVocabulary, 10);
}

TEST_P(SamplingProperties, KeptSetIsThatOfAFullSort) {
  Random random(1);
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    for (const int32_t k : {50, 1000}) {
      Batch batch;
      batch.Add(MakeRow(static_cast<Pattern>(pattern), batch.kind, 20011, random), {.top_k = k});
      const ReferenceRow reference(batch, 0);
      const std::vector<int32_t> kept = reference.Kept();
      // Both ends of every kept token's interval: nothing else can lie between them.
      std::vector<int32_t> expected;
      batch.params.clear();
      for (size_t i = 0; i < kept.size(); ++i) {
        const uint64_t next = i + 1 < kept.size() ? reference.LowestWordFor(kept[i + 1]) : 0;
        for (const uint64_t word : {reference.LowestWordFor(kept[i]), next - 1}) {
          ForceFirstWord(word, batch.params.emplace_back(RowParams{.top_k = k}));
          expected.push_back(kept[i]);
        }
      }
      EXPECT_EQ(Sample(batch).tokens(), expected) << "pattern " << pattern << ", k " << k;
    }
  }
}

// Each token's probability under the filters, in double precision and with no weights.
std::vector<double> IdealShares(const Batch& batch) {
  const RowParams& params = batch.params[0];
  std::vector<double> shares = ExactLogprobs(batch.kind, batch.row(0));
  for (double& share : shares) share = std::exp(share / params.temperature);
  const std::vector<int32_t> ranked = Ranked(batch.row(0));
  const auto keep_while = [&](auto test) {
    double before = 0;
    for (size_t rank = 0; rank < ranked.size(); ++rank) {
      double& share = shares[ranked[rank]];
      if (!test(rank, share, before)) share = 0;
      before += share;
    }
    for (double& share : shares) share /= before;
  };
  const double least = params.min_p * shares[ranked[0]];
  keep_while([&](int32_t rank, double share, double) {
    return share >= least && (params.top_k == 0 || rank < params.top_k);
  });
  keep_while([&](int32_t, double, double before) { return before < params.top_p; });
  return shares;
}

TEST_P(SamplingProperties, PassesChiSquared) {
  constexpr int kDraws = 40000;
  Random random(2);
  uint64_t RowParams::* const counters[] = {&RowParams::seed, &RowParams::step,
                                            &RowParams::row_key};
  for (const RowParams& params : {RowParams{},
                                  {.top_k = 50},
                                  {.top_k = 300, .top_p = 0.9},
                                  {.top_p = 0.7},
                                  {.top_p = 0.05},
                                  {.min_p = 0.1}}) {
    for (const InputKind kind : kKinds) {
      Batch batch = {.kind = kind};
      batch.Add(MakeRow(Pattern::kFlat, kind, 1200, random), params);
      if (kind == InputKind::kLogits) batch.params[0].temperature = 0.8;
      batch.params.resize(kDraws, batch.params[0]);
      const auto counter = counters[random() % 3];
      for (int i = 0; i < kDraws; ++i) batch.params[i].*counter = i;
      std::vector<double> seen(batch.vocabulary);
      for (const int32_t token : Sample(batch).tokens()) seen.at(token) += 1;

      const std::vector<double> shares = IdealShares(batch);
      double statistic = 0;
      double freedom = -1;
      for (size_t token = 0; token < shares.size(); ++token) {
        const double expected = shares[token] * kDraws;
        ASSERT_TRUE(expected > 0 || seen[token] == 0) << "token " << token;
        statistic += expected > 0 ? std::pow(seen[token] - expected, 2) / expected : 0;
        freedom += expected > 0 ? 1 : 0;
      }
      EXPECT_NEAR(statistic, freedom, 4.5 * std::sqrt(2 * freedom));
    }
  }
}

TEST_P(SamplingProperties, ARowIsTheSameAloneAndInAnyCompany) {
  Random random(3);
  for (const InputKind kind : kKinds) {
    Batch batch = {.kind = kind};
    for (int row = 0; row < 60; ++row) {
      AddRandomRow(batch, 50257, random);
      if (row % 2 == 0) GiveRandomTask(batch, random);
    }
    const Outputs together = Sample(batch);
    for (size_t row = 0; row < batch.params.size(); ++row) {
      Batch single = {.kind = kind, .edits = batch.edits, .masks = batch.masks};
      single.Add(batch.row(row), batch.params[row]);
      EXPECT_EQ(Sample(single).bits_of(0), together.bits_of(row)) << "row " << row;
    }
  }
}

TEST_P(SamplingProperties, GoldenTokens) {
  const struct {
    int logits;
    int32_t vocabulary;
    RowParams params;
    int32_t token;
  } goldens[] = {
#include "tests/kernels/sampling/golden.inc"
  };
  for (const auto& golden : goldens) {
    std::vector<float> row(golden.vocabulary);
    for (uint32_t i = 0; i < row.size(); ++i) row[i] = (i * i * 2654435761U >> 20) / 512.0F;
    Batch batch = {.kind = kKinds[golden.logits]};
    batch.Add(row, golden.params);
    EXPECT_EQ(Sample(batch).results[0].token, golden.token);
  }
}

WARPLINE_ON_BOTH_BACKENDS(SamplingProperties);

}  // namespace
}  // namespace warpline::kernels
