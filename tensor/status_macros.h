// Early returns for absl::Status, which Abseil itself does not publish.
#ifndef WARPLINE_TENSOR_STATUS_MACROS_H_
#define WARPLINE_TENSOR_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define WARPLINE_RETURN_IF_ERROR(...)                                        \
  do {                                                                       \
    if (absl::Status status_ = (__VA_ARGS__); !status_.ok()) return status_; \
  } while (false)

#define WARPLINE_JOIN_(a, b) a##b
#define WARPLINE_JOIN(a, b) WARPLINE_JOIN_(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define WARPLINE_ASSIGN_OR_RETURN(target, ...)                                                  \
  auto WARPLINE_JOIN(result_, __LINE__) = (__VA_ARGS__);                                        \
  if (!WARPLINE_JOIN(result_, __LINE__).ok()) return WARPLINE_JOIN(result_, __LINE__).status(); \
  target = *std::move(WARPLINE_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

#endif  // WARPLINE_TENSOR_STATUS_MACROS_H_
