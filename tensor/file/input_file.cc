#include "tensor/file/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>

#include "absl/numeric/int128.h"
#include "absl/strings/str_format.h"
#include "tensor/status_macros.h"

namespace warpline {

static_assert(std::endian::native == std::endian::little);

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe waits for a writer.
  InputFile file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info = {};
  if (file.fd_ < 0 || fstat(file.fd_, &info) != 0) return absl::ErrnoToStatus(errno, "cannot open");
  if (S_ISDIR(info.st_mode)) {
    return absl::InvalidArgumentError("is a directory; name a .npy or .safetensors file");
  }
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError("is a pipe or a device; save the tensor to a file first");
  }
  file.size_ = info.st_size;
  return file;
}

InputFile::~InputFile() {
  if (fd_ >= 0) close(fd_);
}

absl::Status InputFile::Require(uint64_t offset, uint64_t bytes) const {
  const absl::uint128 end = absl::uint128(offset) + bytes;
  if (end <= size_) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("is truncated: it has %d bytes and needs at least %d", size_, end));
}

// Mapping the file would count it as the process's memory, and crash if it shrank.
absl::Status InputFile::Read(int64_t offset, int64_t bytes, char* out) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got = pread(fd_, out + done, bytes - done, offset + done);
    if (got < 0) return absl::ErrnoToStatus(errno, "cannot read");
    if (got == 0) return absl::DataLossError("was truncated while it was being read");
    done += got;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::ReadString(int64_t offset, int64_t bytes) const {
  WARPLINE_RETURN_IF_ERROR(Require(offset, bytes));
  std::string text(bytes, '\0');
  WARPLINE_RETURN_IF_ERROR(Read(offset, bytes, text.data()));
  return text;
}

absl::StatusOr<uint64_t> InputFile::ReadNumber(int64_t offset, int64_t bytes) const {
  WARPLINE_RETURN_IF_ERROR(Require(offset, bytes));
  uint64_t number = 0;
  WARPLINE_RETURN_IF_ERROR(Read(offset, bytes, reinterpret_cast<char*>(&number)));
  return number;
}

}  // namespace warpline
