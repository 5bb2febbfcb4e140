// Numbers and lists as the user types them. Every number is decimal, so 010 is ten.
#ifndef WARPLINE_CLIENT_CLI_NUMBERS_H_
#define WARPLINE_CLIENT_CLI_NUMBERS_H_

#include <concepts>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace warpline::cli {

// A sign and surrounding spaces are allowed. An integer must fit T, and has no point or exponent.
template <typename T>
std::optional<T> ParseNumber(absl::string_view text) {
  T value = 0;
  bool parsed = false;
  if constexpr (std::integral<T>) {
    parsed = absl::SimpleAtoi(text, &value);
  } else if (text.find_first_of("xX") != absl::string_view::npos) {
    return std::nullopt;  // Abseil would read it as hexadecimal.
  } else if constexpr (std::same_as<T, float>) {
    parsed = absl::SimpleAtof(text, &value);
  } else {
    parsed = absl::SimpleAtod(text, &value);
  }
  return parsed ? std::optional(value) : std::nullopt;
}

// The items between commas. Blank text has none, and a comma may start or end the list, as it does
// when a shell loop builds one.
inline std::vector<absl::string_view> SplitList(absl::string_view text) {
  text = absl::StripSuffix(absl::StripPrefix(absl::StripAsciiWhitespace(text), ","), ",");
  if (text.empty()) return {};
  return absl::StrSplit(text, ',');
}

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_NUMBERS_H_
