// std::mutex with Clang's lock annotations. absl::Mutex has them too, but ThreadSanitizer cannot
// see into a packaged Abseil.
#ifndef WARPLINE_SERVER_BASE_MUTEX_H_
#define WARPLINE_SERVER_BASE_MUTEX_H_

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace warpline::server {

class ABSL_LOCKABLE Mutex : public std::mutex {};

// Also what a std::condition_variable waits on.
class ABSL_SCOPED_LOCKABLE Lock : public std::unique_lock<std::mutex> {
 public:
  explicit Lock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : unique_lock(mutex) {}
  ~Lock() ABSL_UNLOCK_FUNCTION() {}  // NOLINT(modernize-use-equals-default): holds the annotation.
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BASE_MUTEX_H_
