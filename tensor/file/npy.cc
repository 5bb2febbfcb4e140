// A .npy file is a magic string, a version, a length, a Python dict of that length, and the data.
#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "tensor/file/layout.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

constexpr uint64_t kMaxHeaderBytes = 1 << 20;

// Reads the few Python literals that a header holds.
class Literals {
 public:
  explicit Literals(absl::string_view text) : text_(text) {}

  bool Take(absl::string_view token) {
    text_ = absl::StripLeadingAsciiWhitespace(text_);
    return absl::ConsumePrefix(&text_, token);
  }

  std::optional<absl::string_view> String() {
    for (const char* quote : {"'", "\""}) {
      if (!Take(quote)) continue;
      const absl::string_view value = TakeUntil(text_.find(quote));
      if (Take(quote)) return value;
    }
    return std::nullopt;
  }

  std::optional<bool> Bool() {
    if (Take("True")) return true;
    if (Take("False")) return false;
    return std::nullopt;
  }

  std::optional<std::vector<int64_t>> Tuple() {
    if (!Take("(")) return std::nullopt;
    std::vector<int64_t> values;
    while (!Take(")")) {
      const absl::string_view digits = TakeUntil(text_.find_first_of("L,)"));
      if (!absl::SimpleAtoi(digits, &values.emplace_back())) return std::nullopt;
      Take("L");  // Python 2 marked long integers.
      Take(",");
    }
    return values;
  }

 private:
  absl::string_view TakeUntil(size_t end) {
    const absl::string_view taken = text_.substr(0, end);
    text_.remove_prefix(taken.size());
    return taken;
  }

  absl::string_view text_;
};

absl::Status Unsupported(absl::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat(
      "holds ", what,
      "; convert it with astype() to float16, float32, float64, bool or a 32- or 64-bit "
      "integer type"));
}

absl::StatusOr<Layout> ParseType(absl::string_view descr) {
  const char order = descr.empty() ? '?' : descr.front();
  for (const StoredType& type : kStoredTypes) {
    // '|' means that the type has no byte order. NumPy says that of bf16 when it lacks ml_dtypes.
    if (absl::StrContains("<>=|", order) && descr.substr(1) == type.npy) {
      return Layout{.dtype = type.dtype,
                    .is_unsigned = type.is_unsigned,
                    .is_short = type.is_short,
                    .big_endian = order == '>'};
    }
  }
  if (descr == "|O") return Unsupported("Python objects, as a ragged list or a dict does");
  return Unsupported(absl::StrCat("elements of type '", Printable(descr), "'"));
}

absl::StatusOr<Layout> ParseHeader(absl::string_view header) {
  const auto damaged = [&] {
    return absl::InvalidArgumentError(
        absl::StrCat("has a damaged .npy header: ", Printable(absl::StripAsciiWhitespace(header))));
  };
  std::optional<absl::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<int64_t>> shape;
  Literals literals(header);
  if (!literals.Take("{")) return damaged();
  while (!literals.Take("}")) {
    const std::optional<absl::string_view> key = literals.String();
    if (!key || !literals.Take(":")) return damaged();
    if (*key == "descr") {
      if (literals.Take("[")) return Unsupported("a structured array");
      descr = literals.String();
    } else if (*key == "fortran_order") {
      fortran_order = literals.Bool();
    } else if (*key == "shape") {
      shape = literals.Tuple();
    }
    literals.Take(",");
  }
  if (!descr || !fortran_order || !shape) return damaged();
  WARPLINE_ASSIGN_OR_RETURN(Layout layout, ParseType(*descr));
  layout.fortran_order = *fortran_order;
  layout.shape = *std::move(shape);
  return layout;
}

}  // namespace

absl::StatusOr<Layout> ReadNpyLayout(const InputFile& file) {
  constexpr int64_t kVersionAt = 6;
  constexpr int64_t kLengthAt = 8;
  WARPLINE_ASSIGN_OR_RETURN(const uint64_t version, file.ReadNumber(kVersionAt, 1));
  if (version < 1 || version > 3) {
    return absl::InvalidArgumentError(
        absl::StrCat("has .npy format version ", version, "; expected 1 to 3"));
  }
  const int64_t length_bytes = version == 1 ? 2 : 4;
  WARPLINE_ASSIGN_OR_RETURN(const uint64_t length, file.ReadNumber(kLengthAt, length_bytes));
  if (length > kMaxHeaderBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("has a .npy header of ", length, " bytes; the limit is ", kMaxHeaderBytes));
  }
  const int64_t header_at = kLengthAt + length_bytes;
  WARPLINE_ASSIGN_OR_RETURN(const std::string header, file.ReadString(header_at, length));
  WARPLINE_ASSIGN_OR_RETURN(Layout layout, ParseHeader(header));
  layout.offset = header_at + length;
  WARPLINE_ASSIGN_OR_RETURN(const int64_t bytes, layout.bytes());
  WARPLINE_RETURN_IF_ERROR(file.Require(layout.offset, bytes));
  return layout;
}

std::string NpyHeader(DType dtype, absl::Span<const int64_t> shape) {
  constexpr size_t kPrefix = 10;  // The magic, version 1.0, and the length of the rest.
  constexpr size_t kAlignment = 64;
  std::string text =
      absl::StrCat("{'descr': '<", std::ranges::find(kStoredTypes, dtype, &StoredType::dtype)->npy,
                   "', 'fortran_order': False, 'shape': (", absl::StrJoin(shape, ", "), "), }");
  const size_t length = (kPrefix + text.size() + kAlignment) / kAlignment * kAlignment - kPrefix;
  text.resize(length - 1, ' ');
  const std::string version_and_length = {1, 0, static_cast<char>(length),
                                          static_cast<char>(length >> 8)};
  return absl::StrCat(kNpyMagic, version_and_length, text, "\n");
}

}  // namespace warpline
