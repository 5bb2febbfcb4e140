// Checks, writes and reads the fields that Sample, Score and Top share. They have the same names in
// each call's arguments, messages and result.
#ifndef WARPLINE_CLIENT_CALLS_ROW_FIELDS_H_
#define WARPLINE_CLIENT_CALLS_ROW_FIELDS_H_

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "client/transport/exchange.h"
#include "warpline/types.h"

namespace warpline::client {

// Arguments with the options that shape a distribution. Top has only the allowed set.
template <typename Args>
concept HasDistribution = requires(Args args) { args.temperature; };

// The server sees only pieces, in which a wrong length could look right.
template <typename Args>
absl::Status CheckLengths(const Args& args, int64_t rows) {
  absl::Status status;
  const auto check = [&](const char* field, int64_t length, bool one_will_do = true) {
    if (length == rows || (one_will_do && length <= 1)) return;
    status.Update(absl::InvalidArgumentError(
        absl::StrCat(field, ": got ", length, " values for ", rows, " rows; give ",
                     one_will_do ? "one, or " : "", "one for each row")));
  };
  if constexpr (requires { args.tokens; }) check("tokens", args.tokens.size(), false);
  if constexpr (HasDistribution<Args>) {
    check("top_k", args.top_k.size());
    check("top_p", args.top_p.size());
    check("min_p", args.min_p.size());
    check("temperature", args.temperature.size());
    check("logit_bias", args.logit_bias.size());
    check("prompt_tokens", args.prompt_tokens.size());
    check("output_tokens", args.output_tokens.size());
    check("repetition_penalty", args.repetition_penalty.size());
    check("frequency_penalty", args.frequency_penalty.size());
    check("presence_penalty", args.presence_penalty.size());
  }
  if constexpr (requires { args.step; }) {
    check("step", args.step.size());
    if (!args.row_seeds.empty()) check("row_seeds", args.row_seeds.size(), false);
  }
  if (args.allowed_tokens) check("allowed_tokens", args.allowed_tokens->rows);
  if (args.allowed_bitmask) check("allowed_bitmask", args.allowed_bitmask->rows);
  check("allowed_ids", args.allowed_ids.size());
  return status;
}

// What each row's own token lists add to it. Empty if no row has its own.
template <typename Args>
std::vector<int64_t> ListBytes(const Args& args) {
  std::vector<int64_t> bytes;
  const auto add = [&](const auto& lists, const auto& words) {
    if (lists.size() <= 1) return;
    bytes.resize(lists.size());
    for (size_t row = 0; row < lists.size(); ++row) bytes[row] += 4 * words(lists[row]);
  };
  add(args.allowed_ids, [](const AllowedIds& ids) { return std::ssize(ids.tokens); });
  if constexpr (HasDistribution<Args>) {
    add(args.logit_bias, [](const LogitBias& bias) { return 2 * std::ssize(bias.tokens); });
    add(args.prompt_tokens, std::ranges::ssize);
    add(args.output_tokens, std::ranges::ssize);
  }
  return bytes;
}

// How many tokens a reply may list for each row.
template <typename Args>
int64_t ReplyEntries(const Args& args) {
  if constexpr (HasDistribution<Args>) {
    return int64_t{std::max(args.logprobs.value_or(0), 0)} + std::max(args.kept.value_or(0), 0);
  } else {
    return args.n;
  }
}

// The part of an option that goes with `rows`.
template <typename T>
absl::Span<const T> Cut(const std::vector<T>& values, RowRange rows) {
  if (values.size() <= 1) return values;
  return absl::MakeConstSpan(values).subspan(rows.first, rows.count);
}

void Append(const auto& values, auto* field) { field->Add(values.begin(), values.end()); }

// Negative ids are padding. The server would skip them, but each takes ten bytes on the wire.
void AppendIds(const std::vector<int32_t>& ids, auto* field) {
  for (const int32_t id : ids) {
    if (id >= 0) field->Add(id);
  }
}

void WriteDistribution(const auto& args, RowRange rows, auto& message) {
  Append(Cut(args.top_k, rows), message.mutable_top_k());
  Append(Cut(args.top_p, rows), message.mutable_top_p());
  Append(Cut(args.min_p, rows), message.mutable_min_p());
  Append(Cut(args.temperature, rows), message.mutable_temperature());
  Append(Cut(args.repetition_penalty, rows), message.mutable_repetition_penalty());
  Append(Cut(args.frequency_penalty, rows), message.mutable_frequency_penalty());
  Append(Cut(args.presence_penalty, rows), message.mutable_presence_penalty());
  for (const LogitBias& bias : Cut(args.logit_bias, rows)) {
    v1::LogitBias& added = *message.add_logit_bias();
    Append(bias.tokens, added.mutable_tokens());
    Append(bias.values, added.mutable_values());
  }
  for (const auto& tokens : Cut(args.prompt_tokens, rows)) {
    AppendIds(tokens, message.add_prompt_tokens()->mutable_tokens());
  }
  for (const auto& tokens : Cut(args.output_tokens, rows)) {
    AppendIds(tokens, message.add_output_tokens()->mutable_tokens());
  }
  if (args.logprobs) message.set_logprobs(*args.logprobs);
  if (args.logprobs_mode) {
    message.set_logprobs_mode(args.logprobs_mode == LogprobsMode::kProcessed
                                  ? v1::LOGPROBS_MODE_PROCESSED
                                  : v1::LOGPROBS_MODE_RAW);
  }
  if (args.kept) message.set_kept(*args.kept);
}

// Sizes the parts of `result` that describe each row's distribution, so that every piece can write
// its own rows as it arrives and no reply has to be kept.
void MakeRoomForDistribution(const auto& args, int64_t rows, bool logprobs, auto& result) {
  if (logprobs) {
    result.logprobs.resize(rows);
    result.entropy.resize(rows);
  }
  if (args.logprobs.value_or(0) > 0) result.top_logprobs.resize(rows);
  if (args.kept) result.kept.resize(rows);
}

// Converts a reply's `entries` into their rows of `into`, unless that was not asked for. Returns
// whether there was one for each row.
bool ReadEach(const auto& entries, RowRange rows, auto& into, const auto& convert) {
  if (into.empty()) return true;
  if (entries.size() != rows.count) return false;
  std::transform(entries.begin(), entries.end(), into.begin() + rows.first, convert);
  return true;
}

bool ReadDistribution(const auto& response, RowRange rows, auto& result) {
  const auto copy = [](const auto& field) { return std::vector(field.begin(), field.end()); };
  const auto top = [&](const v1::TopLogprobs& list) {
    return TopLogprobs{copy(list.tokens()), copy(list.logprobs())};
  };
  const auto kept = [&](const v1::KeptSet& set) {
    return KeptSet{set.count(), copy(set.tokens()), copy(set.logprobs())};
  };
  return ReadEach(response.logprobs(), rows, result.logprobs, std::identity()) &&
         ReadEach(response.entropy(), rows, result.entropy, std::identity()) &&
         ReadEach(response.top_logprobs(), rows, result.top_logprobs, top) &&
         ReadEach(response.kept(), rows, result.kept, kept);
}

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_CALLS_ROW_FIELDS_H_
