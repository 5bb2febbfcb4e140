#include "client/cli/given_tokens.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/token_text.h"
#include "tensor/file/checkpoint.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

absl::Status TokensError(const std::string& spec, absl::string_view cause) {
  return absl::InvalidArgumentError(absl::StrCat("--tokens ", Printable(spec), ": ", cause));
}

// Whether a regular file is for the text parser. The tensor reader explains every other kind.
bool StartsAsText(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string start(16, '\0');
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) return true;  // UTF-16.
  const auto is_binary = [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); };
  return file.is_open() && std::ranges::none_of(start, is_binary) &&
         !start.starts_with("version h");
}

// Null if `spec` stands for a tensor.
std::unique_ptr<std::istream> OpenText(const std::string& spec) {
  namespace fs = std::filesystem;
  if (spec == "-") return std::make_unique<std::istream>(std::cin.rdbuf());
  std::error_code ignored;
  const fs::file_status status = fs::status(spec, ignored);
  if (!fs::exists(status)) {
    const bool is_list = spec.find_first_not_of("0123456789+-,;[] \t\r\n") == std::string::npos;
    return is_list ? std::make_unique<std::istringstream>(spec) : nullptr;
  }
  const bool is_text = fs::is_regular_file(status) ? StartsAsText(spec) : !fs::is_directory(status);
  return is_text ? std::make_unique<std::ifstream>(spec, std::ios::binary) : nullptr;
}

}  // namespace

absl::StatusOr<GivenTokens> GivenTokens::Open(const std::string& spec, const TensorFile& input) {
  const int64_t rows = input.rows();
  GivenTokens tokens;
  if (const std::unique_ptr<std::istream> text = OpenText(spec)) {
    if (text->peek() == std::char_traits<char>::to_int_type(kNpyMagic[0])) {
      return TokensError(spec, "is a .npy file in a pipe, which takes only text; name the file");
    }
    absl::StatusOr<std::vector<int32_t>> parsed = ParseTokenText(*text, rows);
    if (!parsed.ok()) return TokensError(spec, parsed.status().message());
    tokens.from_text_ = *std::move(parsed);
    return tokens;
  }
  WARPLINE_ASSIGN_OR_RETURN(tokens.file_, OpenTensor(spec, Rank::kAny));
  const TensorFile& file = *tokens.file_;
  if (file.rows() * file.columns() != rows) {
    return TokensError(spec, absl::StrCat("has shape ", ShapeText(file.shape()), "; expected [",
                                          rows, "], a token for each row"));
  }
  // [seq, batch] has as many tokens as [batch, seq], in another order.
  if (input.shape().size() > 2 && file.shape().size() > 1) {
    const auto leading = absl::MakeConstSpan(input.shape()).first(input.shape().size() - 1);
    if (absl::MakeConstSpan(file.shape()).subspan(0, leading.size()) != leading) {
      return TokensError(spec, absl::StrCat("has shape ", ShapeText(file.shape()), "; expected ",
                                            ShapeText(leading), ", a token for each row"));
    }
  }
  // NumPy gives an empty list the type f64.
  if (rows > 0 && !IsInteger(file.dtype())) {
    return TokensError(spec, absl::StrCat("holds ", DTypeName(file.dtype()),
                                          "; expected integers. Convert it with astype(int)"));
  }
  return tokens;
}

absl::StatusOr<std::vector<int64_t>> GivenTokens::Read(Slab slab) const {
  if (file_ == nullptr || slab.rows == 0) {
    const auto first = from_text_.begin() + slab.first;
    return std::vector<int64_t>(first, first + slab.rows);
  }
  std::vector<int64_t> tokens(slab.rows);
  if (const int64_t width = file_->columns(); file_->rows() == 1 || width == 1) {
    WARPLINE_RETURN_IF_ERROR(
        file_->ReadElements(slab.first, slab.rows, DType::kI64, tokens.data()));
  } else {
    // [sequences, positions], which a file in Fortran order does not store in the order of the
    // rows.
    const int64_t first = slab.first / width;
    const int64_t count = (slab.first + slab.rows - 1) / width + 1 - first;
    std::vector<int64_t> sequences(count * width);
    WARPLINE_RETURN_IF_ERROR(file_->ReadRows(first, count, DType::kI64, sequences.data()));
    std::copy_n(sequences.begin() + slab.first % width, slab.rows, tokens.begin());
  }
  for (const int64_t token : tokens) {
    if (token >= 0 || !file_->is_unsigned()) continue;
    return TokensError(file_->spec(),
                       absl::StrCat(static_cast<uint64_t>(token), " is not a token id"));
  }
  return tokens;
}

}  // namespace warpline::cli
