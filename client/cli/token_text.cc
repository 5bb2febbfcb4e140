#include "client/cli/token_text.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cli/numbers.h"
#include "tensor/file/layout.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

// Far longer than any number or heading. It keeps a file that is not text out of memory.
constexpr size_t kLongestWord = 200;

bool Separates(char c) {
  return absl::ascii_isspace(c) || absl::string_view(",;[](){}\"'#").find(c) != std::string::npos;
}

class TokenReader {
 public:
  explicit TokenReader(int64_t rows) : rows_(rows) {}

  absl::Status Add(char c) {
    if (c == '\0') return Error("has a zero byte, as UTF-16 does; save the file as UTF-8");
    const bool ends_line = c == '\n' || c == '\r';
    if (in_comment_ && !ends_line) return absl::OkStatus();
    if (!Separates(c)) {
      word_ += c;
      return word_.size() > kLongestWord ? NotAnId(word_) : absl::OkStatus();
    }
    if (!word_.empty()) WARPLINE_RETURN_IF_ERROR(EndWord());
    in_comment_ = (in_comment_ || c == '#') && !ends_line;
    if (c == '\n') ++line_;
    if (ends_line) on_this_line_ = 0;
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<int32_t>> Finish() && {
    WARPLINE_RETURN_IF_ERROR(Add('\n'));
    if (count_ == rows_) return std::move(tokens_);
    std::string hint;
    if (lines_with_ids_ == rows_) {
      hint =
          absl::StrCat(". Line ", crowded_line_,
                       " has more than one: keep one column, with no separators inside a number");
    } else if (count_ == rows_ + 1) {
      hint = ". If the first is a column's name, remove it";
    } else if (count_ < rows_) {
      hint = skipped_;
    }
    return absl::InvalidArgumentError(
        absl::StrCat("has ", count_, " ids for ", rows_, " rows; give one for each row", hint));
  }

 private:
  absl::Status EndWord() {
    const std::string whole = std::exchange(word_, {});
    const absl::string_view word = count_ == 0 ? absl::StripPrefix(whole, "\xef\xbb\xbf") : whole;
    // NumPy and PyTorch print these after the values.
    in_comment_ = absl::StartsWith(word, "dtype=") || absl::StartsWith(word, "device=");
    if (in_comment_) return absl::OkStatus();
    const std::optional<double> number = ParseNumber<double>(word);
    // Such as "token", or the "array" and "tensor" that Python prints.
    const bool is_heading =
        !number && count_ == 0 && std::ranges::none_of(word, absl::ascii_isdigit);
    if (is_heading) {
      if (!word.empty()) {
        skipped_ =
            absl::StrCat(". '", Printable(word), "' on line ", line_, " was taken for a heading");
      }
      return absl::OkStatus();
    }
    if (!number || !std::isfinite(*number) || *number != std::floor(*number) ||
        *number > INT32_MAX) {
      return NotAnId(word);
    }
    if (++on_this_line_ == 1) ++lines_with_ids_;
    if (on_this_line_ == 2 && crowded_line_ == 0) crowded_line_ = line_;
    if (++count_ <= rows_) tokens_.push_back(static_cast<int32_t>(std::max(*number, -1.0)));
    return absl::OkStatus();
  }

  absl::Status NotAnId(absl::string_view word) const {
    const char* hint = "";
    if (on_this_line_ > 0) hint = "; if the ids are the first column, keep it alone with `cut -f1`";
    if (word == "...") hint = "; Python left some out when it printed them, so use numpy.save";
    return Error(absl::StrCat("'", Printable(word), "' is not a token id", hint));
  }

  absl::Status Error(absl::string_view cause) const {
    return absl::InvalidArgumentError(absl::StrCat("line ", line_, ": ", cause));
  }

  const int64_t rows_;
  std::vector<int32_t> tokens_;
  int64_t count_ = 0;  // Goes on past `rows_`, so that the error can give it.
  std::string word_;
  int64_t line_ = 1;
  int64_t on_this_line_ = 0;
  bool in_comment_ = false;

  // These explain a wrong count.
  int64_t lines_with_ids_ = 0;
  int64_t crowded_line_ = 0;  // The first with several ids.
  std::string skipped_;       // Describes the last word of the heading.
};

}  // namespace

absl::StatusOr<std::vector<int32_t>> ParseTokenText(std::istream& text, int64_t rows) {
  TokenReader reader(rows);
  std::string block(size_t{1} << 12, '\0');
  while (text.read(block.data(), std::ssize(block)).gcount() > 0) {
    for (const char c : absl::string_view(block).substr(0, text.gcount())) {
      WARPLINE_RETURN_IF_ERROR(reader.Add(c));
    }
  }
  if (text.bad()) return absl::DataLossError("cannot be read");
  return std::move(reader).Finish();
}

}  // namespace warpline::cli
