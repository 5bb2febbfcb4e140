#include "tests/kernels/sampling/reference.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <numeric>

namespace warpline::kernels {
namespace {

using Wide = __uint128_t;
using Counter = std::array<uint32_t, 4>;

constexpr uint32_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57};

uint32_t High(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

std::array<uint32_t, 2> RoundKey(uint64_t seed, uint32_t round) {
  return {static_cast<uint32_t>(seed) + round * 0x9E3779B9,
          static_cast<uint32_t>(seed >> 32) + round * 0xBB67AE85};
}

Counter Split(uint64_t low, uint64_t high) {
  return std::bit_cast<Counter>(std::array<uint64_t, 2>{low, high});
}

uint64_t Philox(const RowParams& params) {
  Counter c = Split(params.step, params.row_key);
  for (uint32_t round = 0; round < 10; ++round) {
    const auto key = RoundKey(params.seed, round);
    c = {High(kMultipliers[1], c[2]) ^ c[1] ^ key[0], kMultipliers[1] * c[2],
         High(kMultipliers[0], c[0]) ^ c[3] ^ key[1], kMultipliers[0] * c[0]};
  }
  return std::bit_cast<std::array<uint64_t, 2>>(c)[0];
}

uint64_t SplitMix(uint64_t z) {
  z += 0x9E3779B97F4A7C15;
  z ^= z >> 30;
  z *= 0xBF58476D1CE4E5B9;
  z ^= z >> 27;
  z *= 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

float ScaledLogit(float x, float max, float temperature) {
  if (temperature == 0) temperature = 1;
  const float boost = temperature < std::ldexp(1.0F, -64) ? std::ldexp(1.0F, 64) : 1;
  const float scale = std::numbers::log2e_v<float> / (temperature * boost);
  const float t = std::max((x - max) * boost * scale, -64.0F);
  const float n = std::nearbyint(t);
  float power = 0;
  for (const float c : {0.0013264731F, 0.009671513F, 0.055507336F, 0.24022242F, 0.693147F, 1.0F}) {
    power = power * (t - n) + c;
  }
  return std::ldexp(power, static_cast<int>(n) + 40);
}

}  // namespace

std::vector<float> Edited(const Batch& batch, size_t index) {
  const RowParams& params = batch.params[index];
  std::vector<float> values = batch.Input(index);
  for (size_t token = 0; params.first_mask_word >= 0 && token < values.size(); ++token) {
    const uint32_t word = batch.masks[params.first_mask_word + token / 32];
    if ((word & (1U << token % 32)) == 0) values[token] = -INFINITY;
  }
  for (const TokenEdit& edit :
       std::span(batch.edits).subspan(params.first_edit, params.edit_count)) {
    float& x = values[edit.token];
    if (edit.bias == -INFINITY) x = -INFINITY;
    if (x == -INFINITY) continue;
    const auto set = [&](float value) { x = std::clamp(value, -FLT_MAX, FLT_MAX); };
    set(x + edit.bias);
    if (edit.repeated != 0) {
      set(x > 0 ? x / params.repetition_penalty : x * params.repetition_penalty);
    }
    set(x - params.frequency_penalty * edit.count);
    if (edit.count > 0) set(x - params.presence_penalty);
  }
  return values;
}

std::vector<int32_t> Ranked(std::span<const float> values) {
  std::vector<int32_t> ids(values.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, [&](int32_t a, int32_t b) { return values[a] > values[b]; });
  return ids;
}

ReferenceRow::ReferenceRow(const Batch& batch, size_t index) : top_p_(batch.params[index].top_p) {
  const RowParams& params = batch.params[index];
  const bool logits = batch.kind == InputKind::kLogits;
  const std::vector<float> input = batch.Input(index);
  const auto any = [&](auto test) { return std::ranges::any_of(input, test); };
  status_ = any([](float x) { return std::isnan(x); })       ? RowStatus::kNan
            : any([](float x) { return x == INFINITY; })     ? RowStatus::kInfinite
            : any([&](float x) { return !logits && x < 0; }) ? RowStatus::kNegative
                                                             : RowStatus::kOk;
  if (status_ != RowStatus::kOk) return;
  const std::vector<float> values = Edited(batch, index);
  const std::vector<int32_t> order = Ranked(values);
  const float max = values[order[0]];
  if (max == (logits ? -INFINITY : 0)) {
    status_ = RowStatus::kNoMass;
    return;
  }

  const auto scaled = [&](float x) {
    return logits ? ScaledLogit(x, max, params.temperature) : std::ldexp(x, 39 - std::ilogb(max));
  };
  const float least = params.min_p * scaled(max);
  const size_t k = params.temperature == 0 ? 1 : params.top_k > 0 ? params.top_k : values.size();
  weights_.resize(values.size());
  ranks_.resize(values.size());
  for (size_t rank = 0; rank < order.size(); ++rank) {
    const int32_t token = order[rank];
    ranks_[token] = rank;
    if (rank >= k) continue;
    const float weight = scaled(values[token]);
    if (weight >= least) weights_[token] = weight;
  }
}

int32_t ReferenceRow::Draw(const RowParams& chance) const {
  const auto mass_before = [&](int32_t rank) {
    uint64_t mass = 0;
    for (size_t i = 0; i < weights_.size(); ++i) mass += ranks_[i] < rank ? weights_[i] : 0;
    return mass;
  };
  int32_t ranks = ranks_.size();
  const uint64_t total = mass_before(ranks);
  for (uint64_t word = Philox(chance);; word = SplitMix(word)) {
    const uint64_t point = Wide{word} * mass_before(ranks) >> 64;
    int32_t token = -1;
    for (uint64_t sum = 0; sum <= point;) sum += ranks_[++token] < ranks ? weights_[token] : 0;
    ranks = ranks_[token];
    if (ranks == 0 || top_p_ >= 1) return token;
    const auto p = static_cast<Wide>(std::ldexp(top_p_, 64));
    if (Wide{mass_before(ranks)} << 64 < p * total) return token;
  }
}

std::vector<int32_t> ReferenceRow::Kept() const {
  std::vector<int32_t> kept;
  for (size_t token = 0; token < weights_.size(); ++token) {
    if (weights_[token] > 0) kept.push_back(token);
  }
  return kept;
}

std::vector<int32_t> ReferenceRow::KeptSet() const {
  std::vector<int32_t> kept = Kept();
  std::ranges::sort(kept, {}, [&](int32_t token) { return ranks_[token]; });
  if (top_p_ >= 1) return kept;
  const Wide limit =
      static_cast<Wide>(std::ldexp(top_p_, 64)) * std::reduce(weights_.begin(), weights_.end());
  size_t count = 0;
  uint64_t before = 0;
  do {
    before += weights_[kept[count++]];
  } while (count < kept.size() && Wide{before} << 64 < limit);
  kept.resize(count);
  return kept;
}

uint64_t ReferenceRow::LowestWordFor(int32_t token) const {
  const uint64_t before = std::reduce(weights_.begin(), weights_.begin() + token);
  const uint64_t total = std::reduce(weights_.begin(), weights_.end());
  return ((Wide{before} << 64) + total - 1) / total;
}

std::vector<double> ExactLogprobs(InputKind kind, std::span<const float> values) {
  std::vector<double> logs(values.begin(), values.end());
  if (kind == InputKind::kProbs) {
    for (double& value : logs) value = std::log(value);
  }
  const double max = std::ranges::max(logs);
  double sum = 0;
  for (double& value : logs) sum += std::exp(value -= max);
  for (double& value : logs) value -= std::log(sum);
  return logs;
}

void ForceFirstWord(uint64_t word, RowParams& params) {
  // Newton's iteration doubles the correct bits of an inverse modulo 2^32.
  const auto inverse = [](uint32_t odd) {
    uint32_t x = odd;
    for (int i = 0; i < 4; ++i) x *= 2 - odd * x;
    return x;
  };
  Counter c = Split(word, 0);
  for (uint32_t round = 10; round-- > 0;) {
    const auto key = RoundKey(params.seed, round);
    const uint32_t c0 = c[3] * inverse(kMultipliers[0]);
    const uint32_t c2 = c[1] * inverse(kMultipliers[1]);
    c = {c0, c[0] ^ High(kMultipliers[1], c2) ^ key[0], c2,
         c[2] ^ High(kMultipliers[0], c0) ^ key[1]};
  }
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(c);
  params.step = halves[0];
  params.row_key = halves[1];
}

}  // namespace warpline::kernels
