#include "client/calls/allowed_mask.h"

#include <cstring>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

int64_t WordsFor(int64_t tokens, int64_t bits) { return (tokens + bits - 1) / bits; }

void PackBools(const char* bools, int64_t count, char* out) {
  for (int64_t i = 0; i < count; ++i) out[i / 8] |= static_cast<char>((bools[i] != 0) << (i % 8));
}

// For 32-bit words that are each kept in a 64-bit integer, as NumPy makes of a list.
absl::Status NarrowWords(const char* wide, int64_t count, char* out) {
  for (int64_t i = 0; i < count; ++i) {
    int64_t word = 0;
    std::memcpy(&word, wide + 8 * i, 8);
    if (word < INT32_MIN || word > UINT32_MAX) {
      return absl::InvalidArgumentError(absl::StrCat(
          "allowed_bitmask: has a column for each 32 tokens, but ", word, " is not a 32-bit word"));
    }
    std::memcpy(out + 4 * i, &word, 4);
  }
  return absl::OkStatus();
}

}  // namespace

AllowedMask::AllowedMask(const std::optional<MatrixView>& bools,
                         const std::optional<MatrixView>& bitmask, bool has_ids)
    : is_bools_(bools.has_value()),
      has_other_form_(has_ids || (bools && bitmask)),
      matrix_(bools ? bools : bitmask),
      field_(bools ? "allowed_tokens" : "allowed_bitmask") {
  if (matrix_) words_ = is_bools_ ? WordsFor(matrix_->columns, 32) : matrix_->columns;
}

absl::Status AllowedMask::CheckForm(const char* operation) const {
  if (!matrix_) return absl::OkStatus();
  if (has_other_form_) {
    return absl::InvalidArgumentError(absl::StrCat(
        operation, ": set at most one of allowed_tokens, allowed_ids and allowed_bitmask"));
  }
  const char* type = DTypeName(matrix_->dtype);
  if (is_bools_ && matrix_->dtype != DType::kBool) {
    return absl::InvalidArgumentError(
        absl::StrCat("allowed_tokens: holds ", type,
                     "; expected a bool for each token. Pass token ids as allowed_ids, and packed "
                     "bits as allowed_bitmask"));
  }
  if (!is_bools_ && !IsInteger(matrix_->dtype)) {
    return absl::InvalidArgumentError(
        absl::StrCat("allowed_bitmask: holds ", type,
                     "; expected 32- or 64-bit words. Pass bools as allowed_tokens"));
  }
  return CheckMemory(field_, *matrix_);
}

absl::Status AllowedMask::SetVocabulary(int64_t vocabulary) {
  if (!matrix_) return absl::OkStatus();
  words_ = WordsFor(vocabulary, 32);
  const int64_t bits = is_bools_ ? 1 : 8 * ElementBytes(matrix_->dtype);
  const int64_t expected = WordsFor(vocabulary, bits);
  const int64_t columns = matrix_->columns;
  if (columns == expected || (bits == 64 && columns == words_)) return absl::OkStatus();
  std::string message = absl::StrCat(field_, ": has ", columns, " columns; expected ", expected,
                                     " columns for a vocabulary of ", vocabulary);
  if (columns < expected) {
    absl::StrAppend(&message,
                    ". A model's head is often padded to more tokens than its tokenizer has: "
                    "extend the mask over the padding with ",
                    bits == 1 ? "false" : "zeros", ", or use allowed_ids");
  }
  return absl::InvalidArgumentError(message);
}

absl::Status AllowedMask::Attach(CallContext& call, RowRange rows, Request& request,
                                 v1::Tensor& tensor) const {
  if (matrix_->rows <= 1) rows = {0, matrix_->rows};
  if (matrix_->dtype == DType::kI32) {
    request.Attach(call, *matrix_, rows, tensor);
    return absl::OkStatus();
  }
  std::string packed(rows.count * words_ * 4, '\0');
  for (int64_t row = 0; row < rows.count; ++row) {
    const char* in =
        static_cast<const char*>(matrix_->data) + (rows.first + row) * RowBytes(*matrix_);
    char* out = packed.data() + row * words_ * 4;
    if (matrix_->dtype == DType::kBool) {
      PackBools(in, matrix_->columns, out);
    } else if (matrix_->columns == WordsFor(words_, 2)) {
      std::memcpy(out, in, words_ * 4);
    } else {
      WARPLINE_RETURN_IF_ERROR(NarrowWords(in, words_, out));
    }
  }
  tensor.set_dtype(v1::D_TYPE_I32);
  tensor.add_shape(rows.count);
  tensor.add_shape(words_);
  request.Attach(absl::Cord(std::move(packed)), tensor);
  return absl::OkStatus();
}

}  // namespace warpline::client
