#ifndef WARPLINE_TENSOR_FILE_INPUT_FILE_H_
#define WARPLINE_TENSOR_FILE_INPUT_FILE_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace warpline {

// Owns an open regular file. Thread-safe. Errors do not repeat the path.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::string& path);

  InputFile(InputFile&& other) noexcept : fd_(std::exchange(other.fd_, -1)), size_(other.size_) {}
  ~InputFile();

  int64_t size() const { return size_; }

  // Says that the file is truncated unless it has `bytes` bytes from `offset` on.
  absl::Status Require(uint64_t offset, uint64_t bytes) const;

  absl::Status Read(int64_t offset, int64_t bytes, char* out) const;
  absl::StatusOr<std::string> ReadString(int64_t offset, int64_t bytes) const;

  // A little-endian number of up to 8 bytes.
  absl::StatusOr<uint64_t> ReadNumber(int64_t offset, int64_t bytes) const;

 private:
  explicit InputFile(int fd) : fd_(fd) {}

  int fd_;
  int64_t size_ = 0;
};

}  // namespace warpline

#endif  // WARPLINE_TENSOR_FILE_INPUT_FILE_H_
