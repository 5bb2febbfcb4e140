#include "tests/kernels/sampling/random_rows.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace warpline::kernels {
namespace {

template <typename T>
T OneOf(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

RowParams RandomParams(InputKind kind, int32_t vocabulary, Random& random) {
  RowParams params = {.seed = random(), .step = random(), .row_key = random()};
  const auto any_k = static_cast<int32_t>(random() % vocabulary);
  params.top_k = OneOf(random, {0, 0, 0, 1, 2, 10, 50, 50, 100, 128, 300, 1000, 1025, 5000, 8191,
                                any_k, vocabulary - 1});
  if (params.top_k >= vocabulary) params.top_k = any_k;
  params.top_p = OneOf(random, {1.0F, 1.0F, 1.0F, 1.0F, 1e30F, 0.9999999F, 0.9F, 0.9F, 0.5F, 0.01F,
                                FLT_TRUE_MIN, 0.0F});
  params.min_p = OneOf(random, {0.0F, 0.0F, 0.0F, 0.0F, 0.0F, FLT_TRUE_MIN, 1e-6F, 0.05F, 1.0F});
  params.top_logprobs = OneOf(random, {-1, -1, -1, 0, 1, 20, kMaxTopLogprobs});
  if (kind == InputKind::kLogits) {
    params.temperature = OneOf(
        random, {1.0F, 1.0F, 1.0F, 0.7F, 0.7F, 5.0F, 0.0F, 1e-3F, 1e-25F, 1e-42F, 1e30F, FLT_MAX});
  }
  return params;
}

void AddRandomEdits(Batch& batch, Random& random) {
  RowParams& params = batch.params.back();
  params.repetition_penalty = OneOf(random, {1.0F, 1.3F, 0.5F, FLT_TRUE_MIN, FLT_MAX});
  params.frequency_penalty = OneOf(random, {0.0F, 0.4F, -0.4F, FLT_MAX});
  params.presence_penalty = OneOf(random, {0.0F, 1.5F, -FLT_MAX});
  std::vector<TokenEdit> edits;
  const uint64_t gap = OneOf(random, {1, 30, batch.vocabulary});
  for (int32_t token = random() % gap; token < batch.vocabulary; token += 1 + random() % gap) {
    edits.push_back({token, OneOf(random, {0.0F, 0.0F, 2.5F, -3.0F, -INFINITY}),
                     OneOf(random, {0, 1, 7}), OneOf(random, {0, 1})});
  }
  batch.Edit(edits);
}

}  // namespace

std::vector<float> MakeRow(Pattern pattern, InputKind kind, int32_t vocabulary, Random& random) {
  const bool logits = kind == InputKind::kLogits;
  const auto from_logit = [&](float logit) { return logits ? logit : std::exp(logit); };
  std::normal_distribution<float> normal;
  const int32_t peak = random() % vocabulary;
  const auto value = [&](int32_t token) -> float {
    const float z = normal(random);
    switch (pattern) {
      case Pattern::kPeaked:
        return from_logit(8 * z - 30);
      case Pattern::kFlat:
        return from_logit(z);
      case Pattern::kUniform:
        return 0.25;
      case Pattern::kFewLevels:
        return from_logit(std::round(z));
      case Pattern::kTiesUnderOnePeak:
        return from_logit(token == peak ? 3 : -1);
      case Pattern::kRising:
        return from_logit(4.0F * token / vocabulary);
      case Pattern::kLowIdsFirst:
        return from_logit(z - 2 * std::log(token + 1.0F));
      case Pattern::kComb:
        return from_logit(token % 32 == 0 && token < 512 * 32 ? 2 + z / 9 : z / 9);
      case Pattern::kSparse:
        return from_logit(token == peak || z > 3.3 ? z : -INFINITY);
      case Pattern::kDenormal:
        return (logits ? z : std::abs(z)) * 1e-42F;
      case Pattern::kHuge:
        return FLT_MAX * std::tanh(logits ? 2 * z : std::abs(2 * z));
      case Pattern::kSignedZeros:
        return std::copysign(token == peak && !logits ? 1 : 0, token == peak ? 1 : z);
    }
    return NAN;
  };
  std::vector<float> row(vocabulary);
  for (int32_t token = 0; token < vocabulary; ++token) row[token] = value(token);
  return row;
}

void AddRandomRow(Batch& batch, int32_t vocabulary, Random& random) {
  const auto pattern = static_cast<Pattern>(random() % kPatterns);
  std::vector<float> row = MakeRow(pattern, batch.kind, vocabulary, random);
  while (random() % 16 == 0) {
    row[random() % vocabulary] = OneOf(random, {NAN, -NAN, INFINITY, -INFINITY, -FLT_TRUE_MIN});
  }
  batch.Add(row, RandomParams(batch.kind, vocabulary, random));
  if (batch.kind == InputKind::kProbs) return;
  if (random() % 8 == 0) AddRandomEdits(batch, random);
  if (random() % 8 == 0) {
    std::vector<int32_t> allowed(OneOf(random, {0, 3, 200, vocabulary}));
    for (int32_t& token : allowed) token = random() % vocabulary;
    batch.Allow(allowed);
  }
}

void GiveRandomTask(Batch& batch, Random& random) {
  RowParams& params = batch.params.back();
  params.task = OneOf(random, {RowTask::kDraw, RowTask::kDraw, RowTask::kScore, RowTask::kScore,
                               batch.kind == InputKind::kLogits ? RowTask::kTop : RowTask::kDraw});
  const std::span<const float> row = batch.row(batch.params.size() - 1);
  params.token =
      random() % 2 == 0 ? random() % row.size() : std::ranges::max_element(row) - row.begin();
  params.mode = OneOf(random, {LogprobsMode::kRaw, LogprobsMode::kProcessed});
  if (params.task == RowTask::kTop || random() % 3 == 0) {
    params.list_size = OneOf(random, {0, 1, 10, 128, 129, 300, 1000, kMaxListSize});
  }
  if (params.task == RowTask::kTop) params.list_size = std::max(params.list_size, 1);
}

void GiveRandomHead(Batch& batch, Random& random) {
  std::vector<float> bias;
  if (random() % 3 != 0)
    bias = MakeRow(Pattern::kFlat, InputKind::kLogits, batch.vocabulary, random);
  batch.SetHead(std::move(bias), OneOf(random, {1.0F, 0.0625F, 3.1F}),
                OneOf(random, {0.0F, 2.0F, 30.0F}));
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

}  // namespace warpline::kernels
