#include "kernels/sampling/options.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/sampling/option_rules.h"
#include "tensor/status_macros.h"

namespace warpline::kernels {
namespace {

using Options = SamplingOptions;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// `values` is not empty.
template <typename Values>
const auto& ForRow(const Values& values, int64_t row) {
  return values[values.size() == 1 ? 0 : row];
}

Options::Tokens TokensOf(Options::Tokens list) { return list; }
Options::Tokens TokensOf(const Options::Bias& list) { return list.tokens; }
Options::Tokens TokensOf(const Options::Allowed& list) { return list.tokens; }

absl::Status CheckRange(const char* name, std::optional<int32_t> value, int32_t low, int32_t high) {
  if (!value || (*value >= low && *value <= high)) return absl::OkStatus();
  return Invalid(name, ": ", *value, " is out of range; expected ", low, " to ", high);
}

class Checker {
 public:
  Checker(const Options& options, const RowsShape& shape) : options_(options), shape_(shape) {}

  absl::Status Count(absl::string_view name, int64_t count, bool logits_only) const {
    if (count > 0 && logits_only && shape_.kind == InputKind::kProbs) {
      return Invalid(name, ": applies to logits, but the input is probs");
    }
    if (count <= 1 || count == shape_.rows) return absl::OkStatus();
    return Invalid(name, ": has ", count, " values; expected 1, or one for each of the ",
                   shape_.rows, " rows");
  }

  absl::Status Floats(const FloatOption& option) const {
    const absl::Span<const float> values = options_.*option.values;
    WARPLINE_RETURN_IF_ERROR(Count(option.name, values.size(), option.logits_only));
    for (size_t i = 0; i < values.size(); ++i) {
      if (option.Accepts(values[i])) continue;
      return Invalid(option.name, ": ", values[i], Where(values.size(), i),
                     " is out of range; expected ", option.expected);
    }
    return absl::OkStatus();
  }

  absl::Status Seeds() const {
    const int64_t seeds = std::ssize(options_.row_seeds);
    if (seeds > 0 && options_.seed) return Invalid("seed: set it or row_seeds, not both");
    if (seeds > 0 && seeds != shape_.rows) {
      return Invalid("row_seeds: has ", seeds, " values; expected one for each of the ",
                     shape_.rows, " rows");
    }
    if ((seeds > 0 || options_.seed) && options_.step.empty() && shape_.rows > 0) {
      return Invalid("step: missing; a seed needs the position in the decode loop, or every token ",
                     "would reuse one random number");
    }
    return Count("step", options_.step.size(), false);
  }

  // Adds what the lists will take up to `bytes`.
  template <typename List>
  absl::Status Tokens(absl::string_view name, const std::vector<List>& lists,
                      int64_t& bytes) const {
    constexpr bool kMayBePadded = !std::is_same_v<List, Options::Bias>;
    WARPLINE_RETURN_IF_ERROR(Count(name, lists.size(), true));
    for (size_t i = 0; i < lists.size(); ++i) {
      bytes += sizeof(std::vector<TokenEdit>) + TokensOf(lists[i]).size() * sizeof(TokenEdit);
      for (const int32_t token : TokensOf(lists[i])) {
        if ((token >= 0 || kMayBePadded) && token < shape_.vocabulary) continue;
        return Invalid(name, ": token ", token, Where(lists.size(), i),
                       " is outside the vocabulary; expected 0 to ", shape_.vocabulary - 1);
      }
    }
    return absl::OkStatus();
  }

  absl::Status BiasValues() const {
    const size_t count = options_.logit_bias.size();
    for (size_t i = 0; i < count; ++i) {
      const Options::Bias& bias = options_.logit_bias[i];
      if (bias.values.size() != bias.tokens.size()) {
        return Invalid("logit_bias: has ", bias.tokens.size(), " tokens but ", bias.values.size(),
                       " values", Where(count, i));
      }
      for (const float value : bias.values) {
        if (IsBias(value)) continue;
        return Invalid("logit_bias: ", value, Where(count, i),
                       " is out of range; expected a finite value or -inf");
      }
    }
    return absl::OkStatus();
  }

  absl::Status GivenTokens() const {
    if (std::ssize(options_.tokens) != shape_.rows) {
      return Invalid("tokens: has ", options_.tokens.size(),
                     " values; expected one for each of the ", shape_.rows, " rows");
    }
    for (int64_t row = 0; row < shape_.rows; ++row) {
      if (options_.tokens[row] < shape_.vocabulary) continue;
      return Invalid("tokens: token ", options_.tokens[row], " for row ", options_.first_row + row,
                     " is outside the vocabulary; expected 0 to ", shape_.vocabulary - 1);
    }
    return absl::OkStatus();
  }

  absl::Status AllowedSet() const {
    for (size_t i = 0; i < options_.allowed_ids.size(); ++i) {
      if (!options_.allowed_ids[i].all || options_.allowed_ids[i].tokens.empty()) continue;
      return Invalid("allowed_ids: has both `all` and tokens",
                     Where(options_.allowed_ids.size(), i));
    }
    if (!options_.allowed_bitmask) return absl::OkStatus();
    if (!options_.allowed_ids.empty()) {
      return Invalid("allowed_ids: give the allowed set as ids or as a mask, not both");
    }
    WARPLINE_RETURN_IF_ERROR(Count("allowed_tokens", 1, true));
    const auto [rows, words] = *options_.allowed_bitmask;
    const int64_t needed = shape_.mask_words();
    // A mask of 64-bit words may have half a word to spare.
    const bool wide_enough = words == needed || words == needed + needed % 2;
    if (wide_enough && (rows == 1 || rows == shape_.rows)) return absl::OkStatus();
    return Invalid(
        "allowed_tokens: shape is [", rows, ", ", words, "]; expected [", shape_.rows, " or 1, ",
        needed, "] for a vocabulary of ", shape_.vocabulary, " at 32 tokens a word",
        words < needed ? ". Heads are often padded beyond their tokenizer's tokens: extend the "
                         "mask with zeros to cover that padding, or use allowed_ids"
                       : "");
  }

 private:
  std::string Where(size_t count, size_t index) const {
    return count == 1 ? "" : absl::StrCat(" for row ", options_.first_row + index);
  }

  const Options& options_;
  const RowsShape& shape_;
};

// Stable. A long context sorts much faster by digits than by comparing.
void SortByToken(std::vector<TokenEdit>& edits) {
  constexpr int kDigitBits = 10;
  constexpr int kDigits = 1 << kDigitBits;
  static_assert(kMaxVocabulary <= kDigits * kDigits);
  if (edits.size() < 128) return void(std::ranges::stable_sort(edits, {}, &TokenEdit::token));
  std::vector<TokenEdit> sorted(edits.size());
  for (const int shift : {0, kDigitBits}) {
    std::array<int32_t, kDigits> next = {};
    for (const TokenEdit& edit : edits) ++next[(edit.token >> shift) % kDigits];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    for (const TokenEdit& edit : edits) sorted[next[(edit.token >> shift) % kDigits]++] = edit;
    edits.swap(sorted);
  }
}

// Folds the edits of each token into one. They are sorted by token.
void Fold(std::vector<TokenEdit>& edits) {
  size_t kept = 0;
  for (const TokenEdit& edit : edits) {
    if (kept == 0 || edits[kept - 1].token != edit.token) {
      edits[kept++] = edit;
      continue;
    }
    TokenEdit& sum = edits[kept - 1];
    sum.bias = std::min(sum.bias + edit.bias, FLT_MAX);
    sum.count += edit.count;
    sum.repeated |= edit.repeated;
  }
  edits.resize(kept);
}

// `edit(list, i)` is the edit for the i-th token of a list.
template <typename List, typename MakeEdit>
std::vector<std::vector<TokenEdit>> ToEdits(const std::vector<List>& lists, MakeEdit edit) {
  std::vector<std::vector<TokenEdit>> all;
  for (const List& list : lists) {
    const Options::Tokens tokens = TokensOf(list);
    std::vector<TokenEdit>& edits = all.emplace_back();
    edits.reserve(tokens.size());
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (tokens[i] >= 0) edits.push_back(edit(list, i));
    }
    SortByToken(edits);
    Fold(edits);
  }
  return all;
}

// Calls `take(values, set)` for each option that is a number for all rows or for each.
template <typename Take>
void ForEachNumber(const Options& options, const RowsShape& shape, Take take) {
  take(options.row_seeds, [](RowParams& row, uint64_t seed) { row.seed = seed; });
  take(options.step, [](RowParams& row, uint64_t step) { row.step = step; });
  take(options.top_k,
       [&](RowParams& row, int64_t k) { row.top_k = TopKParam(k, shape.vocabulary); });
  for (const FloatOption& option : kFloatOptions) {
    take(options.*option.values, [&](RowParams& row, float value) { option.Set(row, value); });
  }
  if (options.task != RowTask::kScore) return;
  take(options.tokens,
       [](RowParams& row, int64_t token) { row.token = std::max<int64_t>(token, 0); });
}

// What the rows share is worked out once: a large batch would keep a GPU waiting otherwise.
std::vector<RowParams> MakeParams(const Options& options, const RowsShape& shape) {
  RowParams common = {
      .seed = options.seed.value_or(0),
      .top_logprobs = options.logprobs.value_or(-1),
      .task = options.task,
      .mode = options.logprobs_mode,
      .list_size = options.task == RowTask::kTop ? options.n : options.kept.value_or(-1)};
  ForEachNumber(options, shape, [&](auto values, auto set) {
    if (values.size() == 1) set(common, values[0]);
  });
  std::vector<RowParams> params(shape.rows, common);
  ForEachNumber(options, shape, [&](auto values, auto set) {
    if (values.size() <= 1) return;
    for (int64_t row = 0; row < shape.rows; ++row) set(params[row], values[row]);
  });
  if (options.row_seeds.empty()) {
    for (int64_t row = 0; row < shape.rows; ++row) params[row].row_key = options.first_row + row;
  }
  return params;
}

}  // namespace

absl::StatusOr<int64_t> CheckOptions(const Options& options, const RowsShape& shape) {
  const Checker check(options, shape);
  WARPLINE_RETURN_IF_ERROR(check.Count("top_k", options.top_k.size(), false));
  for (const FloatOption& option : kFloatOptions) WARPLINE_RETURN_IF_ERROR(check.Floats(option));
  WARPLINE_RETURN_IF_ERROR(check.Seeds());
  int64_t bytes = shape.rows * sizeof(RowParams);
  WARPLINE_RETURN_IF_ERROR(check.Tokens("logit_bias", options.logit_bias, bytes));
  WARPLINE_RETURN_IF_ERROR(check.Tokens("prompt_tokens", options.prompt_tokens, bytes));
  WARPLINE_RETURN_IF_ERROR(check.Tokens("output_tokens", options.output_tokens, bytes));
  WARPLINE_RETURN_IF_ERROR(check.Tokens("allowed_ids", options.allowed_ids, bytes));
  WARPLINE_RETURN_IF_ERROR(check.BiasValues());
  WARPLINE_RETURN_IF_ERROR(check.AllowedSet());
  WARPLINE_RETURN_IF_ERROR(CheckRange("logprobs", options.logprobs, 0, kMaxTopLogprobs));
  WARPLINE_RETURN_IF_ERROR(CheckRange("kept", options.kept, 0, kMaxListSize));
  if (options.task == RowTask::kScore) WARPLINE_RETURN_IF_ERROR(check.GivenTokens());
  if (options.task == RowTask::kTop) {
    WARPLINE_RETURN_IF_ERROR(CheckRange("n", options.n, 1, kMaxListSize));
  }
  return bytes;
}

RowOptions::RowOptions(const Options& options, const RowsShape& shape)
    : mask_words_(shape.mask_words()), params_(MakeParams(options, shape)) {
  sources_.push_back(ToEdits(options.logit_bias, [](const Options::Bias& list, size_t i) {
    return TokenEdit{.token = list.tokens[i], .bias = list.values[i]};
  }));
  sources_.push_back(ToEdits(options.prompt_tokens, [](Options::Tokens list, size_t i) {
    return TokenEdit{.token = list[i], .repeated = 1};
  }));
  sources_.push_back(ToEdits(options.output_tokens, [](Options::Tokens list, size_t i) {
    return TokenEdit{.token = list[i], .count = 1, .repeated = 1};
  }));
  std::erase_if(sources_, [](const auto& lists) { return lists.empty(); });
  for (const auto& lists : sources_) {
    max_edits_ += std::ssize(*std::ranges::max_element(lists, {}, &Edits::size));
  }
  max_edits_ = std::min(max_edits_, shape.vocabulary);

  for (const Options::Allowed& list : options.allowed_ids) {
    auto& ids = allowed_.emplace_back();
    if (!list.all) ids.emplace(list.tokens.begin(), list.tokens.end());
  }
}

int32_t RowOptions::WriteEdits(int64_t row, TokenEdit* out) const {
  Edits edits;
  for (const auto& lists : sources_) {
    const Edits& list = ForRow(lists, row);
    const auto added = edits.insert(edits.end(), list.begin(), list.end());
    std::ranges::inplace_merge(edits, added, {}, &TokenEdit::token);
  }
  Fold(edits);
  std::ranges::copy(edits, out);
  return static_cast<int32_t>(edits.size());
}

bool RowOptions::WriteAllowed(int64_t row, uint32_t* out) const {
  if (allowed_.empty() || !ForRow(allowed_, row)) return false;
  std::fill_n(out, mask_words_, 0);
  for (const int32_t token : *ForRow(allowed_, row)) {
    if (token >= 0) out[token / 32] |= uint32_t{1} << (token % 32);
  }
  return true;
}

}  // namespace warpline::kernels
