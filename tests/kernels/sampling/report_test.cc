// Scores, entropy, kept sets and top-n, against a full sort and float64.
#include <gmock/gmock.h>

#include <cfloat>
#include <cmath>
#include <numbers>
#include <numeric>

#include "tests/kernels/sampling/fixture.h"
#include "tests/kernels/sampling/random_rows.h"
#include "tests/kernels/sampling/reference.h"

namespace warpline::kernels {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::FloatNear;
using List = std::vector<TokenLogprob>;

constexpr InputKind kLogits = InputKind::kLogits;
constexpr LogprobsMode kProcessed = LogprobsMode::kProcessed;
constexpr float kInf = INFINITY;

struct Distribution {
  std::vector<int32_t> ranked;  // The tokens that it includes.
  std::vector<double> logprobs;
  double entropy = 0;
};

Distribution Over(std::vector<int32_t> ranked, InputKind kind, const std::vector<float>& values,
                  double temperature) {
  Distribution exact = {std::move(ranked), std::vector<double>(values.size(), -kInf)};
  const double max = values[exact.ranked[0]];
  double sum = 0;
  for (const int32_t token : exact.ranked) {
    const double value = values[token];
    exact.logprobs[token] = kind == kLogits ? (value - max) / temperature : std::log(value / max);
    sum += std::exp(exact.logprobs[token]);
  }
  for (const int32_t token : exact.ranked) {
    exact.logprobs[token] -= std::log(sum);
    exact.entropy -= std::exp(exact.logprobs[token]) * exact.logprobs[token];
  }
  return exact;
}

std::vector<int32_t> RankedAbove(const std::vector<float>& values, float least) {
  std::vector<int32_t> ranked = Ranked(values);
  std::erase_if(ranked, [&](int32_t token) { return values[token] <= least; });
  return ranked;
}

void ExpectLogprob(float logprob, double exact) {
  if (exact < -FLT_MAX) {
    EXPECT_LE(logprob, -FLT_MAX);
  } else {
    EXPECT_NEAR(logprob, exact, 3e-6 + 2e-7 * std::abs(exact));
  }
}

// The first `size` places hold the best tokens, and the rest are unwritten.
void ExpectList(std::span<const TokenLogprob> list, int32_t size, const Distribution& exact) {
  for (int32_t i = 0; i < std::ssize(list); ++i) {
    const int32_t token = i >= size                      ? kUnwritten
                          : i < std::ssize(exact.ranked) ? exact.ranked[i]
                                                         : -1;
    ASSERT_EQ(list[i].token, token) << "place " << i;
    if (i < size) ExpectLogprob(list[i].logprob, token < 0 ? -kInf : exact.logprobs[token]);
  }
}

void ExpectTop(const Batch& batch, size_t row, const Outputs& outputs) {
  const std::vector<float> values = Edited(batch, row);
  const Distribution best = {RankedAbove(values, -kInf), {values.begin(), values.end()}};
  EXPECT_EQ(outputs.results[row].token, -1);
  ExpectList(outputs.list_of(row), batch.params[row].list_size, best);
  for (const auto& [token, score] : outputs.list_of(row)) {
    ASSERT_TRUE(token < 0 || score == values[token]) << "token " << token;
  }
}

void ExpectReports(const Batch& batch, size_t row, const Outputs& outputs) {
  const RowParams& params = batch.params[row];
  const RowResult& result = outputs.results[row];
  const ReferenceRow reference(batch, row);
  const std::vector<float> input = batch.Input(row);
  const float massless = batch.kind == kLogits ? -kInf : 0;
  const bool scores = params.task == RowTask::kScore;
  const bool has_options = !scores || params.mode == kProcessed || params.list_size >= 0;
  const bool may_be_empty =
      params.task == RowTask::kTop || (!has_options && std::ranges::max(input) > massless);
  const bool excused = may_be_empty && reference.status() == RowStatus::kNoMass;
  ASSERT_EQ(result.status, excused ? RowStatus::kOk : reference.status());
  if (result.status != RowStatus::kOk) {
    EXPECT_THAT(result, FieldsAre(-1, result.status, kUnwritten, kUnwritten, kUnwritten));
    return ExpectList(outputs.list_of(row), 0, {});
  }
  if (params.task == RowTask::kTop) return ExpectTop(batch, row, outputs);
  ASSERT_EQ(result.token, scores ? params.token : reference.Draw(params));

  Distribution processed;
  if (has_options) {
    processed = Over(reference.KeptSet(), batch.kind, Edited(batch, row),
                     params.temperature == 0 ? 1 : params.temperature);
  }
  EXPECT_EQ(result.kept_count, params.list_size < 0 ? kUnwritten : std::ssize(processed.ranked));
  ExpectList(outputs.list_of(row), params.list_size, processed);
  if (!scores && params.top_logprobs < 0) {
    EXPECT_EQ(result.logprob, kUnwritten);
    return;
  }
  const Distribution exact = params.mode == kProcessed
                                 ? processed
                                 : Over(RankedAbove(input, massless), batch.kind, input, 1);
  ExpectLogprob(result.logprob, exact.logprobs[result.token]);
  EXPECT_NEAR(result.entropy, exact.entropy, 3e-6 + 3e-11 * batch.vocabulary);
  ExpectList(outputs.top_of(row), params.top_logprobs, exact);
}

Batch RandomTasks(uint64_t seed, int32_t vocabulary, int rows) {
  constexpr DType kDTypes[] = {DType::kF32, DType::kF32, DType::kF16, DType::kBF16};
  Random random(seed);
  Batch batch = {.kind = seed % 3 == 0 ? InputKind::kProbs : kLogits,
                 .dtype = kDTypes[seed % 4],
                 .padding = static_cast<int32_t>(random() % 2 * (random() % 40))};
  for (int row = 0; row < rows; ++row) {
    AddRandomRow(batch, vocabulary, random);
    GiveRandomTask(batch, random);
  }
  if (batch.kind == kLogits && seed % 4 == 0) GiveRandomHead(batch, random);
  return batch;
}

class SamplingReports : public BackendTest {
 protected:
  static void ExpectAgreement(const Batch& batch) {
    const Outputs outputs = Sample(batch);
    for (size_t row = 0; row < batch.params.size() && !HasFailure(); ++row) {
      SCOPED_TRACE(::testing::Message() << "row " << row << ": " << Describe(batch, row));
      ExpectReports(batch, row, outputs);
    }
  }

  static Outputs SampleOne(InputKind kind, const std::vector<float>& row, const RowParams& params) {
    Batch batch = {.kind = kind};
    batch.Add(row, params);
    return Sample(batch);
  }
};

TEST_P(SamplingReports, AgreeWithFloat64OnSmallVocabularies) {
  for (uint64_t seed = 0; seed < 250 && !HasFailure(); ++seed) {
    ExpectAgreement(RandomTasks(seed, 1 + Random(~seed)() % (2 << seed % 13), 20));
  }
}

TEST_P(SamplingReports, AgreeWithFloat64OnRealVocabularies) {
  uint64_t seed = 0;
  for (const int32_t vocabulary : {50257, 128256, 262144}) {
    for (int i = 0; i < 4; ++i)
      ExpectAgreement(RandomTasks(seed++, vocabulary, 500000 / vocabulary));
  }
}

// The worst case for truncation: as many tokens as can be, each just too light to have a weight.
TEST_P(SamplingReports, AgreeWithFloat64UnderTheLongestTail) {
  Batch batch = {.kind = kLogits};
  std::vector<float> row(kMaxVocabulary, -27.73F);
  row[5] = 0;
  batch.Add(row, {.task = RowTask::kScore});
  ExpectAgreement(batch);
}

// The worst cases for sums in f32: terms that all round the same way, and terms too small to count.
TEST_P(SamplingReports, AgreeWithFloat64WhereRoundingLeansOneWay) {
  for (const int32_t vocabulary : {1000, 20011}) {
    Batch batch = {.kind = kLogits};
    for (int step = 0; step < 100; ++step) {
      std::vector<float> row(vocabulary, -0.2F * static_cast<float>(step));
      row[0] = 0;
      batch.Add(row, {.task = RowTask::kScore, .token = step % 2});
    }
    ExpectAgreement(batch);
  }
}

TEST_P(SamplingReports, ScoringGivesTheBitsThatSamplingReported) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Batch batch = RandomTasks(seed, seed < 4 ? 50257 : 3001, 24);
    for (RowParams& params : batch.params) {
      params.task = RowTask::kDraw;
      params.top_logprobs = std::max(params.top_logprobs, 0);
    }
    const Outputs drawn = Sample(batch);
    for (size_t row = 0; row < batch.params.size(); ++row) {
      if (drawn.results[row].status != RowStatus::kOk) continue;
      // The drawn token, and then each of the top n, in a batch of another size.
      Batch again = batch;
      again.values.assign(batch.row(row).begin(), batch.row(row).end());
      again.params = {batch.params[row]};
      again.params[0].task = RowTask::kScore;
      again.params[0].seed = 0;
      again.params[0].token = drawn.results[row].token;
      for (const auto& [token, logprob] : drawn.top_of(row).first(3)) {
        if (token < 0) break;
        again.params.push_back(again.params[0]);
        again.params.back().token = token;
        again.params.back().top_logprobs = again.params.back().list_size = -1;
      }
      const Outputs scored = Sample(again);
      ASSERT_EQ(scored.bits_of(0), drawn.bits_of(row)) << Describe(batch, row);
      for (size_t i = 1; i < again.params.size(); ++i) {
        ASSERT_EQ(scored.results[i].logprob, drawn.top_of(row)[i - 1].logprob);
        ASSERT_EQ(scored.results[i].entropy, drawn.results[row].entropy);
      }
    }
  }
}

// A caller that has lists or a mask for some rows may give the other rows ones without effect.
TEST_P(SamplingReports, AMaskOrAnEditWithoutEffectChangesNoBit) {
  Random random(1);
  const std::vector<float> row = MakeRow(Pattern::kFlat, kLogits, 20011, random);
  std::vector<int32_t> all(row.size());
  std::iota(all.begin(), all.end(), 0);
  for (const LogprobsMode mode : {LogprobsMode::kRaw, kProcessed}) {
    for (const int32_t top_logprobs : {0, 9}) {
      const RowParams params = {.top_logprobs = top_logprobs, .temperature = 0.7, .mode = mode};
      Batch batch = {.kind = kLogits};
      batch.Add(row, params);
      batch.Edit({{.token = 0}});
      batch.Add(row, params);
      batch.Allow(all);
      const Outputs outputs = Sample(batch);
      const Outputs plain = SampleOne(kLogits, row, params);
      EXPECT_EQ(outputs.bits_of(0), plain.bits_of(0));
      EXPECT_EQ(outputs.bits_of(1), plain.bits_of(0));
    }
  }
}

TEST_P(SamplingReports, WithNoOptionsProbabilitiesHaveTheSameBitsInBothModes) {
  Random random(1);
  const std::vector<float> row = MakeRow(Pattern::kPeaked, InputKind::kProbs, 20011, random);
  EXPECT_EQ(SampleOne(InputKind::kProbs, row, {.top_logprobs = 9}).bits_of(0),
            SampleOne(InputKind::kProbs, row, {.top_logprobs = 9, .mode = kProcessed}).bits_of(0));
}

TEST_P(SamplingReports, RawLogprobsKeepTheirBits) {
  std::vector<float> row(50257);
  for (uint32_t i = 0; i < row.size(); ++i) row[i] = (i * i * 2654435761U >> 20) / 512.0F;
  const RowParams params = {.top_logprobs = 1, .task = RowTask::kScore, .token = 44293};
  const Outputs logits = SampleOne(kLogits, row, params);
  const Outputs probs = SampleOne(InputKind::kProbs, row, params);
  EXPECT_THAT((std::vector{logits.results[0].logprob, logits.top[0].logprob,
                           probs.results[0].logprob, probs.top[0].logprob}),
              ElementsAre(-14.303927F, -8.739474F, -11.320625F, -10.130797F));
}

TEST_P(SamplingReports, ProcessedIsTheDistributionThatIsDrawnFrom) {
  const auto is = [](int32_t token, double share) {
    return FieldsAre(token, FloatNear(std::log(share), 1e-6));
  };
  const RowParams params = {
      .top_p = 0.8, .task = RowTask::kScore, .token = 3, .mode = kProcessed, .list_size = 4};
  const Outputs outputs = SampleOne(InputKind::kProbs, {1, 4, 2, 1}, params);
  const double entropy = std::log(7) - (4 * std::log(4) + 2 * std::numbers::ln2) / 7;
  EXPECT_THAT(outputs.results[0], FieldsAre(3, RowStatus::kOk, -kInf, FloatNear(entropy, 1e-6), 3));
  EXPECT_THAT(List(outputs.lists.begin(), outputs.lists.end() - 1),
              ElementsAre(is(1, 4.0 / 7), is(2, 2.0 / 7), is(0, 1.0 / 7), FieldsAre(-1, -kInf)));
}

TEST_P(SamplingReports, ACertainTokenHasNoSurprise) {
  const RowParams greedy = {
      .top_logprobs = 0, .temperature = 0, .mode = kProcessed, .list_size = 0};
  EXPECT_THAT(SampleOne(kLogits, {1, 3, 3}, greedy).results[0],
              FieldsAre(1, RowStatus::kOk, 0, 0, 1));
  EXPECT_THAT(SampleOne(InputKind::kProbs, {0, 0.3}, {.top_logprobs = 0}).results[0],
              FieldsAre(1, RowStatus::kOk, 0, 0, kUnwritten));
}

// Rounding makes the weights of neighbouring logits dip now and then. Min-p at such a dip keeps a
// token, and drops one that ranks before it.
TEST_P(SamplingReports, AKeptSetMaySkipARank) {
  std::vector<float> row = {0};
  for (float logit = -0.3F; row.size() < 3000; logit = std::nextafter(logit, -kInf))
    row.push_back(logit);
  Batch batch = {.kind = kLogits};
  batch.Add(row, {.list_size = kMaxListSize});
  const RowParams params = batch.params[0];
  int found = 0;
  for (int step = 0; step < 302 && found < 3; ++step) {
    const float min_p = 0.740818F - static_cast<float>(step) * 0x1p-24F;  // Each float in turn.
    batch.params = {params};
    batch.params[0].min_p = min_p;
    const std::vector<int32_t> kept = ReferenceRow(batch, 0).KeptSet();
    if (kept.back() + 1 == std::ssize(kept)) continue;
    ++found;
    batch.params[0].list_size = kept.size();
    batch.params.push_back(batch.params[0]);
    batch.params[1].top_k = 1000;
    ExpectAgreement(batch);
  }
  EXPECT_GT(found, 0);
}

TEST_P(SamplingReports, TopObeysTheMaskAndFillsUp) {
  Batch batch = {.kind = kLogits};
  for (const std::vector<int32_t>& allowed : {std::vector{0, 2, 3, 4}, {}}) {
    batch.Add({{2, 9, -kInf, 2, 3}}, {.task = RowTask::kTop, .list_size = 6});
    batch.Allow(allowed);
  }
  batch.SetHead({0, 0, 0, 0, -4}, 0.5, 0);
  const Outputs outputs = Sample(batch);
  const auto empty = FieldsAre(-1, -kInf);
  EXPECT_THAT(
      List(outputs.lists.begin(), outputs.lists.begin() + 6),
      ElementsAre(FieldsAre(0, 1), FieldsAre(3, 1), FieldsAre(4, -0.5), empty, empty, empty));
  EXPECT_EQ(outputs.results[1].status, RowStatus::kOk);
  EXPECT_THAT(List(outputs.lists.begin() + 7, outputs.lists.end() - 1), ::testing::Each(empty));
}

TEST_P(SamplingReports, NeitherAMaskNorACapHidesABadSum) {
  for (const auto& [sum, cap, status] : {std::tuple(kInf, 30.0F, RowStatus::kInfinite),
                                         {NAN, 30.0F, RowStatus::kNan},
                                         {FLT_MAX, 0.0F, RowStatus::kInfinite},
                                         {FLT_MAX, 30.0F, RowStatus::kOk}}) {
    for (const RowTask task : {RowTask::kDraw, RowTask::kScore, RowTask::kTop}) {
      Batch batch = {.kind = kLogits};
      batch.Add({{1, sum}}, {.task = task, .list_size = task == RowTask::kTop ? 1 : -1});
      batch.Allow({0});
      batch.SetHead({}, 2, cap);
      EXPECT_EQ(Sample(batch).results[0].status, status);
    }
  }
}

WARPLINE_ON_BOTH_BACKENDS(SamplingReports);

}  // namespace
}  // namespace warpline::kernels
