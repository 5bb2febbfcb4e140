#ifndef WARPLINE_CLIENT_CALLS_ALLOWED_MASK_H_
#define WARPLINE_CLIENT_CALLS_ALLOWED_MASK_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "client/runtime/call_context.h"
#include "client/transport/exchange.h"
#include "warpline/types.h"

namespace warpline::client {

// A call's `allowed_tokens` or `allowed_bitmask`, on its way to the wire's 32-bit words. It refers
// to `args`.
class AllowedMask {
 public:
  template <typename Args>
  explicit AllowedMask(const Args& args)
      : AllowedMask(args.allowed_tokens, args.allowed_bitmask, !args.allowed_ids.empty()) {}

  // Checks the types, and that at most one form of the allowed set is given.
  absl::Status CheckForm(const char* operation) const;

  // Checks the width. The server does that for a call that does not know its vocabulary.
  absl::Status SetVocabulary(int64_t vocabulary);

  // The server sees only 32-bit words. It cannot check the number of bools, or tell that the last
  // 64-bit word is half padding.
  bool needs_vocabulary() const { return matrix_ && matrix_->dtype != DType::kI32; }

  // What a row's own mask adds to it on the wire.
  int64_t row_bytes() const { return matrix_ && matrix_->rows > 1 ? 4 * words_ : 0; }

  bool given() const { return matrix_.has_value(); }

  // Fills `tensor`, a part of `request`, with the mask for `rows`. Only if a mask was given.
  absl::Status Attach(CallContext& call, RowRange rows, Request& request, v1::Tensor& tensor) const;

 private:
  AllowedMask(const std::optional<MatrixView>& bools, const std::optional<MatrixView>& bitmask,
              bool has_ids);

  const bool is_bools_;
  const bool has_other_form_;
  const std::optional<MatrixView>& matrix_;
  const char* const field_;
  int64_t words_ = 0;  // In a row on the wire.
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_CALLS_ALLOWED_MASK_H_
