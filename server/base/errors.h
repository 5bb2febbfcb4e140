// The statuses that the server makes most often.
#ifndef WARPLINE_SERVER_BASE_ERRORS_H_
#define WARPLINE_SERVER_BASE_ERRORS_H_

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace warpline::server {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// The name of the mark on a status, and of the trailing metadata that carries it to callers.
inline constexpr char kRetryable[] = "warpline-retryable";

// `error`, marked as one that the same request may not meet later. Programs read the mark, and
// people the words that this adds.
inline absl::Status Retryable(const absl::Status& error) {
  absl::Status marked(error.code(), absl::StrCat(error.message(), "; try again"));
  marked.SetPayload(kRetryable, absl::Cord());
  return marked;
}

inline bool IsRetryable(const absl::Status& status) {
  return status.GetPayload(kRetryable).has_value();
}

inline absl::Status Stopping() {
  return Retryable(absl::UnavailableError("the server is stopping"));
}

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BASE_ERRORS_H_
