#include "kernels/python/native/host_options.h"

#include <algorithm>
#include <limits>
#include <type_traits>

namespace warpline::library {
namespace {

// A launch is laid out for this k. With another it may be slower, but gives the same results.
constexpr int64_t kTypicalTopK = 50;

template <typename T, size_t kInline>
absl::Span<const T> Read(const Array& option, std::type_identity_t<T> typical,
                         absl::InlinedVector<T, kInline>& values) {
  values.assign(option.rows, typical);
  for (int64_t row = 0; option.on_host && row < option.rows; ++row) {
    if constexpr (std::is_floating_point_v<T>) {
      values[row] = option.At<float>(row);
    } else {
      values[row] = option.Integer(row);
    }
  }
  return values;
}

}  // namespace

HostOptions::HostOptions(const RowsCall& call) {
  options_.task = call.task;
  options_.first_row = call.first_row;
  options_.logprobs = call.logprobs;
  options_.logprobs_mode = call.mode;
  if (call.task == kernels::RowTask::kTop) {
    options_.n = call.list_size.value_or(0);
  } else {
    options_.kept = call.list_size;
  }
  ReadNumbers(call.numbers);
  ReadAllowed(call.lists);
  ReadBias(call.lists);
  for (int64_t row = 0; row < call.lists.prompt_tokens.rows; ++row) {
    options_.prompt_tokens.push_back(ReadIds(call.lists.prompt_tokens, row));
  }
  for (int64_t row = 0; row < call.lists.output_tokens.rows; ++row) {
    options_.output_tokens.push_back(ReadIds(call.lists.output_tokens, row));
  }
}

void HostOptions::ReadNumbers(const NumberOptions& numbers) {
  constexpr kernels::RowParams kDefaults;
  options_.top_k = Read(numbers.top_k, kTypicalTopK, top_k_);
  for (int i = 0; i < kFloatOptionCount; ++i) {
    const kernels::FloatOption& rule = kernels::kFloatOptions[i];
    options_.*rule.values = Read(numbers.floats[i], kDefaults.*rule.param, floats_[i]);
  }
  if (numbers.seed.given()) options_.seed = numbers.seed.on_host ? numbers.seed.Integer(0) : 0;
  options_.row_seeds = Read(numbers.row_seeds, 0, row_seeds_);
  options_.step = Read(numbers.step, 0, step_);
  options_.tokens = Read(numbers.tokens, 0, tokens_);
}

void HostOptions::ReadAllowed(const ListOptions& lists) {
  if (lists.mask.given()) {
    const int64_t tokens_each =
        lists.mask.dtype == DType::kBool ? 1 : 8 * ElementBytes(lists.mask.dtype);
    options_.allowed_bitmask = {lists.mask.rows, (lists.mask.columns * tokens_each + 31) / 32};
  }
  for (int64_t row = 0; row < lists.allowed_ids.rows; ++row) {
    kernels::SamplingOptions::Allowed& allowed = options_.allowed_ids.emplace_back();
    allowed.all = lists.allows_all.given() && lists.allows_all.on_host &&
                  lists.allows_all.At<uint8_t>(row) != 0;
    if (!allowed.all) allowed.tokens = ReadIds(lists.allowed_ids, row);
  }
}

void HostOptions::ReadBias(const ListOptions& lists) {
  const Array& given = lists.bias_values;
  const bool dense = !lists.bias_ids.given();
  for (int64_t row = 0; row < given.rows; ++row) {
    if (dense) {
      ids_.emplace_back();
    } else {
      ReadIds(lists.bias_ids, row);
    }
    std::vector<float>& values = biases_.emplace_back();
    for (int64_t column = 0; given.on_host && column < given.columns; ++column) {
      const auto value = given.At<float>(row, column);
      if (dense && value == 0) continue;
      if (dense) ids_.back().push_back(static_cast<int32_t>(column));
      values.push_back(value);
    }
    options_.logit_bias.push_back({ids_.back(), values});
  }
}

kernels::SamplingOptions::Tokens HostOptions::ReadIds(const Array& ids, int64_t row) {
  using Limits = std::numeric_limits<int32_t>;
  std::vector<int32_t>& list = ids_.emplace_back(ids.on_host ? ids.columns : 0);
  for (int64_t i = 0; i < std::ssize(list); ++i) {
    list[i] = std::clamp<int64_t>(ids.Integer(row, i), Limits::min(), Limits::max());
  }
  return list;
}

}  // namespace warpline::library
