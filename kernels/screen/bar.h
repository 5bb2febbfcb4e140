// From bounds on sums to candidates, under a row's options. Both back ends run this code.
//
// A token's value is its logit after the row's mask and edits. A plain token is one that the mask
// allows and no edit names. A biased sum is a sum plus the head's bias.
#ifndef WARPLINE_KERNELS_SCREEN_BAR_H_
#define WARPLINE_KERNELS_SCREEN_BAR_H_

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/head/transform.h"
#include "kernels/sampling/draw.h"
#include "kernels/screen/args.h"
#include "kernels/screen/bound.h"

namespace warpline::kernels::screen {

inline constexpr int kLowestCandidateLimit = 4096;

// Once a launch has more candidates than this, the dense path is about as quick.
WARPLINE_SHARED int CandidateLimit(const ScreenedHead& head) {
  const int third = static_cast<int>(head.tokens / 3);
  return third > kLowestCandidateLimit ? third : kLowestCandidateLimit;
}

WARPLINE_SHARED bool HasMaskOrEdits(const RowParams& row) {
  return row.edit_count > 0 || row.first_mask_word >= 0;
}

// For a row that ScreenServes: whether it has no lists and no log-probabilities.
WARPLINE_SHARED bool WantsOnlyToken(const RowParams& row) {
  return row.task == RowTask::kDraw && row.top_logprobs < 0 && row.list_size < 0;
}

// How many of a row's first tokens can matter, or 0 if the screen leaves that to min-p.
WARPLINE_SHARED int ScreenedTopK(const RowParams& row) {
  const int k = row.task == RowTask::kTop ? row.list_size : sampling::EffectiveTopK(row);
  return k <= kMaxScreenedTopK ? k : 0;
}

WARPLINE_SHARED float BiasOf(const ScreenArgs& args, int token) {
  return args.sample.head.bias == nullptr ? 0 : args.sample.head.bias[token];
}

// A bit for each token of a segment, which is clear for those that only fill it up.
WARPLINE_SHARED uint32_t TokensPresent(const ScreenedHead& head, int segment) {
  const int64_t left = head.tokens - segment * kSegmentTokens;
  return left >= kSegmentTokens ? ~0U : (1U << left) - 1;
}

// `kept` is not NaN. fmaxf is one instruction on a GPU, but a call on a CPU.
WARPLINE_SHARED float Larger(float kept, float other) {
#ifdef __CUDA_ARCH__
  return fmaxf(kept, other);
#else
  return other > kept ? other : kept;
#endif
}

// NaN if either is.
WARPLINE_SHARED float LargerOrNan(float kept, float other) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(kept) : "f"(other));
  return kept;
#else
  return other > kept || std::isnan(other) ? other : kept;
#endif
}

// The largest biased sums of a segment.
struct SegmentBest {
  WARPLINE_SHARED void Add(const Estimate& estimate, float bias, bool plain) {
    upper = LargerOrNan(upper, estimate.upper + bias);
    if (plain) guess = Larger(guess, estimate.guess + bias);
  }

  WARPLINE_SHARED void Add(const SegmentBest& other) {
    upper = LargerOrNan(upper, other.upper);
    guess = Larger(guess, other.guess);
  }

  float upper = -INFINITY;  // Of all tokens: even a banned one can make its row bad.
  float guess = -INFINITY;  // Of plain tokens.
};

// Tokens with a value below `least` cannot matter, provided that `witnesses` tokens have a value of
// at least `witnessed`. A bar is made from guesses, so the dense sums have to show that they do.
struct Bar {
  WARPLINE_SHARED bool Passes(float value) const { return !(value < least); }

  float least;
  float witnessed;
  int witnesses;
};

// A token whose dense sum is needed.
struct Candidate {
  static constexpr int32_t kPlain = -1;
  static constexpr int32_t kNotPlain = -2;  // Found among the plain ones by an infinite bound.

  int32_t token;
  int32_t edit;  // An index into the row's edits, or one of the above.
};

// A row that ScreenServes.
class RowOptions {
 public:
  WARPLINE_SHARED RowOptions(const ScreenArgs& args, const RowParams& params)
      : args_(args), params_(params), scale_and_cap_(args.sample.head) {}

  // Takes biased sums that the best plain token and the ScreenedTopK-th best very likely reach.
  WARPLINE_SHARED Bar ChooseBar(float best_guess, float kth_guess) const {
    // Only tokens of value -inf are below this one, and that is then their dense value too.
    Bar bar = {-FLT_MAX, -FLT_MAX, 0};
    const float kth = scale_and_cap_(kth_guess);
    const int k = ScreenedTopK(params_);
    if (k > 0 && kth > bar.least) bar = {kth, kth, k};
    if (params_.task == RowTask::kTop) return bar;
    const float best = scale_and_cap_(best_guess);
    const sampling::Floor floor(InputKind::kLogits, params_.temperature, params_.min_p);
    const float weightless_below = sampling::ValueOf(floor.Under(best));
    return params_.min_p > 0 && weightless_below > bar.least ? Bar{weightless_below, best, 1} : bar;
  }

  WARPLINE_SHARED uint32_t Allowed(int segment) const {
    return params_.first_mask_word < 0 ? ~0U
                                       : args_.sample.masks[params_.first_mask_word + segment];
  }

  WARPLINE_SHARED const TokenEdit& edit(int index) const {
    return args_.sample.edits[params_.first_edit + index];
  }

  // The value of a plain token, or of one that is taken for banned.
  WARPLINE_SHARED float Value(float biased_sum, bool plain) const {
    const float logit = scale_and_cap_(biased_sum);
    return plain ? logit : sampling::Ban(logit);
  }

  WARPLINE_SHARED float EditedValue(float sum, const TokenEdit& edit) const {
    const bool allowed =
        (Allowed(edit.token / kSegmentTokens) >> edit.token % kSegmentTokens & 1) != 0;
    return sampling::EditLogit(Value(sum + BiasOf(args_, edit.token), allowed), edit, params_);
  }

  WARPLINE_SHARED float ValueOf(const Candidate& candidate, float sum) const {
    if (candidate.edit >= 0) return EditedValue(sum, edit(candidate.edit));
    return Value(sum + BiasOf(args_, candidate.token), candidate.edit == Candidate::kPlain);
  }

 private:
  const ScreenArgs& args_;
  const RowParams& params_;
  ScaleAndCap scale_and_cap_;
};

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_BAR_H_
