#include "client/cli/lines.h"

#include <charconv>
#include <cmath>
#include <iterator>
#include <utility>

namespace warpline::cli {
namespace {

void AppendInteger(int64_t value, std::string& text) {
  char digits[24];
  text.append(digits, std::to_chars(digits, std::end(digits), value).ptr - digits);
}

// As "%.9g", for a magnitude from 0.001 up to 1e9, which is printed without an exponent. Printing
// floats is most of the work of a command that lists many, and this is much faster than to_chars.
void AppendOrdinary(double magnitude, std::string& text) {
  // An f32 has 24 bits, and 10^11 adds 26, so these products are exact and it is rounded only once.
  // No f32 is close enough below a power of ten to be rounded up to it.
  int decimals = 0;
  for (; magnitude < 1e8; ++decimals) magnitude *= 10;
  int64_t rest = std::llrint(magnitude);
  for (; decimals > 0 && rest % 10 == 0; --decimals) rest /= 10;

  char digits[16];
  char* first = std::end(digits);
  for (int place = 0; rest > 0 || place <= decimals; ++place, rest /= 10) {
    if (place == decimals && place > 0) *--first = '.';
    *--first = static_cast<char>('0' + rest % 10);
  }
  text.append(first, std::end(digits) - first);
}

// As "%.9g". NaN never has a sign.
void AppendFloat(float value, std::string& text) {
  if (const double magnitude = std::abs(value); magnitude >= 1e-3 && magnitude < 1e9) {
    if (value < 0) text += '-';
    AppendOrdinary(magnitude, text);
    return;
  }
  char digits[24];
  const double shown = std::isnan(value) ? NAN : value;
  text.append(digits,
              std::to_chars(digits, std::end(digits), shown, std::chars_format::general, 9).ptr);
}

void AppendEntry(int32_t id, float value, std::string& text) {
  AppendInteger(id, text);
  text += '=';
  AppendFloat(value, text);
}

// The likeliest tokens and the kept set, where they were asked for, and the end of the line.
void EndLine(const auto& result, size_t row, std::string& text) {
  const auto append = [&](const auto& list) {
    for (size_t i = 0; i < list.tokens.size() && i < list.logprobs.size(); ++i) {
      text += '\t';
      AppendEntry(list.tokens[i], list.logprobs[i], text);
    }
  };
  if (!result.top_logprobs.empty()) append(result.top_logprobs[row]);
  if (!result.kept.empty()) {
    text += "\tkept=";
    AppendInteger(result.kept[row].count, text);
    append(result.kept[row]);
  }
  text += '\n';
}

}  // namespace

Lines LinesOf(const SampleResult& result) {
  std::string text;
  for (size_t row = 0; row < result.tokens.size(); ++row) {
    AppendInteger(result.tokens[row], text);
    if (!result.logprobs.empty()) AppendFloat(result.logprobs[row], text += '\t');
    EndLine(result, row, text);
  }
  return {std::move(text), result.bad_rows};
}

Lines LinesOf(const ScoreResult& result) {
  std::string text;
  for (size_t row = 0; row < result.logprobs.size(); ++row) {
    AppendFloat(result.logprobs[row], text);
    AppendFloat(result.entropy[row], text += '\t');
    EndLine(result, row, text);
  }
  return {std::move(text), result.bad_rows};
}

Lines LinesOf(const TopResult& result, int32_t n) {
  std::string text;
  text.reserve(result.ids.size() * sizeof("123456=-1.23456789"));
  for (size_t start = 0; start < result.ids.size(); start += n) {
    for (size_t i = start; i < start + n && result.ids[i] >= 0; ++i) {
      if (i > start) text += '\t';
      AppendEntry(result.ids[i], result.scores[i], text);
    }
    text += '\n';
  }
  return {std::move(text), result.bad_rows};
}

}  // namespace warpline::cli
