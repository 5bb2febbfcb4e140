#include "client/cli/token_text.h"

#include <algorithm>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "tests/fuzz/fuzz.h"

namespace warpline::fuzz {
namespace {

constexpr int64_t kRows = 3;

absl::StatusOr<std::vector<int32_t>> Parse(const std::string& text) {
  std::istringstream stream(text);
  return cli::ParseTokenText(stream, kRows);
}

}  // namespace

std::vector<std::string> Seeds() {
  return {"5\n17\n300\n", "\xef\xbb\xbftoken id\r\n\"5\"\r\n\"-100\"\r\n\r\n\"300\"",
          "[[5], [17], [2147483647]]\n",
          "# 3 ids, from savetxt\n5.000000000000000000e+00 1.7e+01;300.0\n",
          "tensor([  5,  17, 300])"};
}

bool Check(const std::string& input) {
  const auto tokens = Parse(input);
  if (!tokens.ok()) {
    const absl::string_view message = tokens.status().message();
    Require(message.size() < 1000 && std::ranges::all_of(message, absl::ascii_isprint),
            "an error is short, and safe to print");
    return false;
  }
  Require(std::ssize(*tokens) == kRows, "there is a token for each row");
  Require(Parse(absl::StrJoin(*tokens, "\n")) == tokens, "a clean copy reads the same");
  return true;
}

}  // namespace warpline::fuzz
