// The arithmetic of the draw, as docs/sampling.md defines it, shared by both back ends. Every
// operation is a single IEEE one, so files that include this are compiled without fusing.
#ifndef WARPLINE_KERNELS_SAMPLING_DRAW_H_
#define WARPLINE_KERNELS_SAMPLING_DRAW_H_

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/sampling/args.h"
#include "kernels/shared.h"

namespace warpline::kernels::sampling {

// ---- Rank ----

// A value and its position as one integer. The larger key ranks first, and no token's key is 0.
// A set of first tokens is given by a cut: it holds the keys that are at least the cut.
using Key = uint64_t;

// Orders floats as integers, with both zeros equal and the positive NaNs above infinity.
WARPLINE_SHARED uint32_t Ordered(float value) {
  const auto bits = BitCast<uint32_t>(value);
  return bits >> 31 != 0 ? -bits : bits | 0x80000000U;
}

WARPLINE_SHARED float FromOrdered(uint32_t ordered) {
  return BitCast<float>(ordered >> 31 != 0 ? ordered & 0x7fffffffU : -ordered);
}

WARPLINE_SHARED Key MakeKey(float value, uint32_t position) {
  return Key{Ordered(value)} << 32 | ~position;
}

WARPLINE_SHARED float ValueOf(Key key) { return FromOrdered(key >> 32); }

WARPLINE_SHARED uint32_t PositionOf(Key key) { return ~key; }

// The cut that keeps every token of at least `value`.
WARPLINE_SHARED Key CutAt(float value) { return MakeKey(value, ~0U); }

// ---- Rows ----

// The value of a token of probability zero.
WARPLINE_SHARED float Massless(InputKind kind) {
  return kind == InputKind::kLogits ? -INFINITY : 0.0F;
}

// The cut that keeps every token of non-zero probability.
WARPLINE_SHARED Key CutAtMass(InputKind kind) { return MakeKey(Massless(kind), 0) + 1; }

// `max` is NaN if any value is.
WARPLINE_SHARED RowStatus Judge(InputKind kind, float min, float max) {
  if (max < INFINITY && max > Massless(kind) && min >= Massless(kind)) return RowStatus::kOk;
  if (std::isnan(max)) return RowStatus::kNan;
  if (max == INFINITY) return RowStatus::kInfinite;
  return min < Massless(kind) ? RowStatus::kNegative : RowStatus::kNoMass;
}

// The row's k, or 0 for no filter.
WARPLINE_SHARED int32_t EffectiveTopK(const RowParams& row) {
  return fminf(row.temperature, row.top_p) == 0 ? 1 : row.top_k;
}

// Here and in EditLogit, NaN and +inf pass through, so that the row is still found to be bad.
WARPLINE_SHARED float Ban(float logit) { return logit < INFINITY ? -INFINITY : logit; }

WARPLINE_SHARED float Saturate(float value) { return fminf(fmaxf(value, -FLT_MAX), FLT_MAX); }

WARPLINE_SHARED float EditLogit(float logit, const TokenEdit& edit, const RowParams& row) {
  // A penalty that does not apply changes no bit, so a GPU needs no branch for it.
  const float repetition = edit.repeated != 0 ? row.repetition_penalty : 1;
  const float frequency = edit.count > 0 ? row.frequency_penalty : 0;
  const float presence = edit.count > 0 ? row.presence_penalty : 0;
  const float biased = Saturate(logit + edit.bias);
  const float divided = (biased > 0 ? biased : 1) / repetition;
  float edited = Saturate(biased > 0 ? divided : biased * repetition);
  edited = Saturate(edited - frequency * static_cast<float>(edit.count));
  edited = Saturate(edited - presence);
  return std::isfinite(logit) & (edit.bias != -INFINITY) ? edited : Ban(logit);
}

// ---- Weights ----

// A row's largest weight is at most 2^40, so the sum of 2^20 weights is exact in any order.
inline constexpr int kWeightBits = 40;

// Adding this rounds a small float to an integer n, and leaves n + kWeightBits in the low bits.
inline constexpr float kRounder = 0x1.8p23F + kWeightBits;
inline constexpr float kLowestExponent = -64;

// 1 + c1 f + ... + c5 f^5 is within 2e-7 of 2^f for |f| <= 1/2.
inline constexpr float kExp2C1 = 0.693147F;
inline constexpr float kExp2C2 = 0.24022242F;
inline constexpr float kExp2C3 = 0.055507336F;
inline constexpr float kExp2C4 = 0.009671513F;
inline constexpr float kExp2C5 = 0.0013264731F;

// Turns one good row's values into integer weights, with temperature and min-p applied.
struct Weigher {
  WARPLINE_SHARED Weigher(InputKind kind, float row_max, float temperature = 1, float min_p = 0)
      : logits(kind == InputKind::kLogits), max(row_max) {
    divisor = !logits ? max : temperature > 0 ? temperature : 1;
    boost = divisor < 0x1p-64F ? 0x1p64F : 1;
    if (logits) {
      scale = static_cast<float>(M_LOG2E) / (divisor * boost);
    } else {
      const uint32_t exponent = BitCast<uint32_t>(divisor * boost) >> 23;
      scale = BitCast<float>((253 + kWeightBits - exponent) << 23);
    }
    least = fmaxf(1, min_p * (logits ? 0x1p40F : max * boost * scale));
  }

  // The base-2 logarithm of a logit's weight over the largest weight.
  WARPLINE_SHARED float Exponent(float logit) const {
    return fmaxf((logit - max) * boost * scale, kLowestExponent);
  }

  template <bool kLogits>
  WARPLINE_SHARED float Scaled(float value) const {
    if (!kLogits) return value * boost * scale;
    const float t = Exponent(value);
    const float rounded = t + kRounder;
    const float f = t - (rounded - kRounder);
    const float power =
        ((((kExp2C5 * f + kExp2C4) * f + kExp2C3) * f + kExp2C2) * f + kExp2C1) * f + 1;
    return BitCast<float>(BitCast<uint32_t>(power) + (BitCast<uint32_t>(rounded) << 23));
  }

  WARPLINE_SHARED uint64_t Truncate(float scaled, bool kept = true) const {
    return static_cast<uint64_t>(kept && scaled >= least ? scaled : 0);
  }

  WARPLINE_SHARED uint64_t Weight(float value) const {
    return Truncate(logits ? Scaled<true>(value) : Scaled<false>(value));
  }

  bool logits;
  float max;
  float divisor;  // The temperature, or the largest probability.
  float boost;    // 2^64 where `scale` alone would overflow, else 1.
  float scale;
  float least;  // Smaller weights count as zero.
};

// Finds a cut below which every weight is zero. It only saves work, so it may err on the low side.
class Floor {
 public:
  WARPLINE_SHARED explicit Floor(InputKind kind, float temperature = 1, float min_p = 0) {
    const bool logits = kind == InputKind::kLogits;
    const float ratio = 0.99F * fmaxf(min_p, 0x1p-40F);
    factor_ = logits ? 1 : ratio;
    addend_ = logits ? logf(ratio) * temperature : 0;
    lowest_ = logits ? -FLT_MAX : FLT_TRUE_MIN;
  }

  WARPLINE_SHARED Key Under(float max) const {
    return CutAt(fmaxf(max * factor_ + addend_, lowest_));
  }

 private:
  float factor_;
  float addend_;
  float lowest_;
};

// ---- Chance ----

// The word of the first round: half of a Philox4x32-10 block.
WARPLINE_SHARED uint64_t FirstWord(const RowParams& row) {
  uint32_t c0 = row.step, c1 = row.step >> 32, c2 = row.row_key, c3 = row.row_key >> 32;
  uint32_t k0 = row.seed, k1 = row.seed >> 32;
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9U, k1 += 0xBB67AE85U) {
    const uint64_t a = uint64_t{0xD2511F53} * c0;
    const uint64_t b = uint64_t{0xCD9E8D57} * c2;
    c0 = (b >> 32) ^ c1 ^ k0;
    c1 = b;
    c2 = (a >> 32) ^ c3 ^ k1;
    c3 = a;
  }
  return uint64_t{c1} << 32 | c0;
}

// One step of SplitMix64.
WARPLINE_SHARED uint64_t NextWord(uint64_t word) {
  word += 0x9E3779B97F4A7C15;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

WARPLINE_SHARED uint64_t MulHigh(uint64_t a, uint64_t b) {
  return static_cast<uint64_t>(static_cast<__uint128_t>(a) * b >> 64);
}

// A token is in the nucleus if the mass before it is below this: `top_p` times the whole `mass`,
// rounded up, and at least 1. `top_p` is below 1.
WARPLINE_SHARED uint64_t NucleusLimit(float top_p, uint64_t mass) {
  const auto p = static_cast<uint64_t>(top_p * 0x1p64F);
  return MulHigh(p, mass) + (p * mass != 0 || p == 0 ? 1 : 0);
}

struct Located {
  Key key;
  uint64_t weight;
};

// Draws a token from those at or above `cut`, under top-p, and returns its key. `tokens` has
//   uint64_t Weigh(Key cut)        the mass of the tokens at or above the cut, and
//   Located Locate(uint64_t mass)  the first of those whose running sum exceeds `mass`.
//
// Top-p is by rejection, which needs no sort: the sum that tests a token is also the one from which
// its replacement is drawn. Every round draws from a set that holds the whole nucleus, so the token
// that is accepted has exactly the nucleus's distribution.
template <typename Tokens>
WARPLINE_SHARED Key Draw(Tokens& tokens, Key cut, const RowParams& row, uint64_t word) {
  uint64_t limit = UINT64_MAX;
  for (Located token = {};; cut = token.key + 1, word = NextWord(word)) {
    const uint64_t mass = tokens.Weigh(cut);
    if (token.key != 0) {
      if (mass < limit) return token.key;
    } else if (row.top_p < 1) {
      limit = NucleusLimit(row.top_p, mass);
    }
    token = tokens.Locate(MulHigh(word, mass));
    // A heavy token needs no test: it would pass even if all the others ranked before it.
    if (mass - token.weight < limit) return token.key;
  }
}

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_DRAW_H_
