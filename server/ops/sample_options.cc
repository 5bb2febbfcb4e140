#include "server/ops/sample_options.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "server/base/random.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using google::protobuf::RepeatedField;
using google::protobuf::RepeatedPtrField;
using kernels::RowParams;
using kernels::TokenEdit;
using Request = v1::SampleRequest;

struct FloatOption {
  const char* name;
  const RepeatedField<float>& (Request::*values)() const;
  float RowParams::* param;
  float low;
  float high;
  const char* expected;
  bool logits_only;
};

constexpr FloatOption kFloatOptions[] = {
    {"top_p", &Request::top_p, &RowParams::top_p, 0, INFINITY, "at least 0", false},
    {"min_p", &Request::min_p, &RowParams::min_p, 0, 1, "0 to 1", false},
    {"temperature", &Request::temperature, &RowParams::temperature, 0, FLT_MAX,
     "a finite value of at least 0", true},
    {"repetition_penalty", &Request::repetition_penalty, &RowParams::repetition_penalty,
     FLT_TRUE_MIN, FLT_MAX, "a finite value above 0", true},
    {"frequency_penalty", &Request::frequency_penalty, &RowParams::frequency_penalty, -FLT_MAX,
     FLT_MAX, "a finite value", true},
    {"presence_penalty", &Request::presence_penalty, &RowParams::presence_penalty, -FLT_MAX,
     FLT_MAX, "a finite value", true},
};

// `values` is not empty.
template <typename Values>
const auto& ForRow(const Values& values, int64_t row) {
  return values[values.size() == 1 ? 0 : row];
}

class Checker {
 public:
  Checker(const Request& request, int64_t rows, int64_t vocabulary)
      : request_(request), rows_(rows), vocabulary_(vocabulary) {}

  absl::Status Count(absl::string_view name, int64_t count, bool logits_only) const {
    if (count > 0 && logits_only && request_.has_probs()) {
      return Invalid(name, ": applies to logits, but the input is probs");
    }
    if (count <= 1 || count == rows_) return absl::OkStatus();
    return Invalid(name, ": has ", count, " values; expected 1, or one for each of the ", rows_,
                   " rows");
  }

  absl::Status Floats(const FloatOption& option) const {
    const RepeatedField<float>& values = (request_.*option.values)();
    WARPLINE_RETURN_IF_ERROR(Count(option.name, values.size(), option.logits_only));
    for (int i = 0; i < values.size(); ++i) {
      if (values[i] >= option.low && values[i] <= option.high) continue;
      return Invalid(option.name, ": ", values[i], Where(values.size(), i),
                     " is out of range; expected ", option.expected);
    }
    return absl::OkStatus();
  }

  absl::Status Seeds() const {
    const int64_t seeds = request_.row_seeds_size();
    if (seeds > 0 && request_.has_seed()) return Invalid("seed: set it or row_seeds, not both");
    if (seeds > 0 && seeds != rows_) {
      return Invalid("row_seeds: has ", seeds, " values; expected one for each of the ", rows_,
                     " rows");
    }
    if ((seeds > 0 || request_.has_seed()) && request_.step().empty() && rows_ > 0) {
      return Invalid("step: missing; a seed needs the position in the decode loop, or every token ",
                     "would reuse one random number");
    }
    return Count("step", request_.step_size(), false);
  }

  // Adds the number of token ids to `total`.
  template <typename List>
  absl::Status Tokens(absl::string_view name, const RepeatedPtrField<List>& lists,
                      int64_t& total) const {
    WARPLINE_RETURN_IF_ERROR(Count(name, lists.size(), true));
    for (int i = 0; i < lists.size(); ++i) {
      total += lists[i].tokens_size();
      for (const int32_t token : lists[i].tokens()) {
        if (token >= 0 && token < vocabulary_) continue;
        return Invalid(name, ": token ", token, Where(lists.size(), i),
                       " is outside the vocabulary; expected 0 to ", vocabulary_ - 1);
      }
    }
    return absl::OkStatus();
  }

  absl::Status BiasValues() const {
    const int count = request_.logit_bias_size();
    for (int i = 0; i < count; ++i) {
      const v1::LogitBias& bias = request_.logit_bias(i);
      if (bias.values_size() != bias.tokens_size()) {
        return Invalid("logit_bias: has ", bias.tokens_size(), " tokens but ", bias.values_size(),
                       " values", Where(count, i));
      }
      for (const float value : bias.values()) {
        if (value <= FLT_MAX) continue;
        return Invalid("logit_bias: ", value, Where(count, i),
                       " is out of range; expected a finite value or -inf");
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Operand> Masks(const Attachments& attachments) const {
    if (!request_.has_allowed_tokens()) return Operand{};
    WARPLINE_RETURN_IF_ERROR(Count("allowed_tokens", 1, true));
    WARPLINE_ASSIGN_OR_RETURN(
        Operand masks,
        CheckOperand("allowed_tokens", request_.allowed_tokens(), attachments, {DType::kI32}));
    const int64_t words = (vocabulary_ + 31) / 32;
    if (masks.columns == words && (masks.rows == 1 || masks.rows == rows_)) return masks;
    return Invalid("allowed_tokens: shape is ", Dimensions(masks), "; expected [", rows_, " or 1, ",
                   words, "] for a vocabulary of ", vocabulary_, " at 32 tokens a word");
  }

 private:
  std::string Where(int count, int index) const {
    return count == 1 ? "" : absl::StrCat(" for row ", request_.first_row() + index);
  }

  const Request& request_;
  const int64_t rows_;
  const int64_t vocabulary_;
};

// Stable. A long context sorts much faster by digits than by comparing.
void SortByToken(std::vector<TokenEdit>& edits) {
  constexpr int kDigitBits = 10;
  constexpr int kDigits = 1 << kDigitBits;
  static_assert(kernels::kMaxVocabulary <= kDigits * kDigits);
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
std::vector<std::vector<TokenEdit>> ToEdits(const RepeatedPtrField<List>& lists, MakeEdit edit) {
  std::vector<std::vector<TokenEdit>> all;
  for (const List& list : lists) {
    std::vector<TokenEdit>& edits = all.emplace_back(list.tokens_size());
    for (int i = 0; i < list.tokens_size(); ++i) edits[i] = edit(list, i);
    SortByToken(edits);
    Fold(edits);
  }
  return all;
}

}  // namespace

absl::StatusOr<int64_t> SampleOptions::Check(const Request& request, const Attachments& attachments,
                                             int64_t rows, int64_t vocabulary) {
  const Checker check(request, rows, vocabulary);
  WARPLINE_RETURN_IF_ERROR(check.Count("top_k", request.top_k_size(), false));
  for (const FloatOption& option : kFloatOptions) WARPLINE_RETURN_IF_ERROR(check.Floats(option));
  WARPLINE_RETURN_IF_ERROR(check.Seeds());
  int64_t tokens = 0;
  WARPLINE_RETURN_IF_ERROR(check.Tokens("logit_bias", request.logit_bias(), tokens));
  WARPLINE_RETURN_IF_ERROR(check.Tokens("prompt_tokens", request.prompt_tokens(), tokens));
  WARPLINE_RETURN_IF_ERROR(check.Tokens("output_tokens", request.output_tokens(), tokens));
  WARPLINE_RETURN_IF_ERROR(check.BiasValues());
  WARPLINE_RETURN_IF_ERROR(check.Masks(attachments).status());
  if (request.logprobs() < 0 || request.logprobs() > kernels::kMaxTopLogprobs) {
    return Invalid("logprobs: ", request.logprobs(), " is out of range; expected 0 to ",
                   kernels::kMaxTopLogprobs);
  }
  const int64_t lists =
      request.logit_bias_size() + request.prompt_tokens_size() + request.output_tokens_size();
  return rows * sizeof(RowParams) + tokens * sizeof(TokenEdit) + lists * sizeof(Edits);
}

SampleOptions::SampleOptions(const Request& request, const Attachments& attachments, int64_t rows,
                             int64_t vocabulary)
    : params_(rows), masks_(*Checker(request, rows, vocabulary).Masks(attachments)) {
  if (request.row_seeds().empty()) seed_ = request.has_seed() ? request.seed() : RandomWord();
  for (int row = 0; row < rows; ++row) {
    RowParams& params = params_[row];
    params.seed = seed_ ? *seed_ : request.row_seeds(row);
    params.row_key = seed_ ? request.first_row() + row : 0;
    if (!request.step().empty()) params.step = ForRow(request.step(), row);
    const int64_t k = request.top_k().empty() ? 0 : ForRow(request.top_k(), row);
    if (k > 0 && k < vocabulary) params.top_k = static_cast<int32_t>(k);
    if (request.has_logprobs()) params.top_logprobs = request.logprobs();
    for (const FloatOption& option : kFloatOptions) {
      const RepeatedField<float>& values = (request.*option.values)();
      // Adding zero turns -0 into 0, for kernels that compare bits.
      if (!values.empty()) params.*option.param = ForRow(values, row) + 0.0F;
    }
  }

  sources_.push_back(ToEdits(request.logit_bias(), [](const v1::LogitBias& list, int i) {
    return TokenEdit{.token = list.tokens(i), .bias = list.values(i)};
  }));
  sources_.push_back(ToEdits(request.prompt_tokens(), [](const v1::TokenList& list, int i) {
    return TokenEdit{.token = list.tokens(i), .repeated = 1};
  }));
  sources_.push_back(ToEdits(request.output_tokens(), [](const v1::TokenList& list, int i) {
    return TokenEdit{.token = list.tokens(i), .count = 1, .repeated = 1};
  }));
  std::erase_if(sources_, [](const auto& lists) { return lists.empty(); });
  for (const auto& lists : sources_) {
    max_edits_ += std::ssize(*std::ranges::max_element(lists, {}, &Edits::size));
  }
  max_edits_ = std::min(max_edits_, vocabulary);
}

int32_t SampleOptions::WriteEdits(int64_t row, TokenEdit* out) const {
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

void SampleOptions::WriteMask(int64_t row, uint32_t* out) const {
  const int64_t bytes = masks_.row_bytes();
  CopyBytes(masks_.data.Subcord(masks_.rows == 1 ? 0 : row * bytes, bytes), out);
}

}  // namespace warpline::server
