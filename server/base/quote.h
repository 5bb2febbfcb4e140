#ifndef WARPLINE_SERVER_BASE_QUOTE_H_
#define WARPLINE_SERVER_BASE_QUOTE_H_

#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace warpline::server {

// A caller's text, escaped and shortened for an error message, which travels in a header.
inline std::string Quote(absl::string_view text) {
  constexpr size_t kShown = 80;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kShown)),
                      text.size() > kShown ? "...\"" : "\"");
}

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BASE_QUOTE_H_
