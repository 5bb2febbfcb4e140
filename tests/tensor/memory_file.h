// Tensor files for tests, written without the code under test.
#ifndef WARPLINE_TESTS_TENSOR_MEMORY_FILE_H_
#define WARPLINE_TESTS_TENSOR_MEMORY_FILE_H_

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <string>

namespace warpline {

// A regular file that lasts as long as this object and touches no disk.
class MemoryFile {
 public:
  explicit MemoryFile(const std::string& content) : fd_(memfd_create("tensor", 0)) {
    if (write(fd_, content.data(), content.size()) != std::ssize(content)) std::abort();
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(fd_); }

  std::string path() const { return "/proc/self/fd/" + std::to_string(fd_); }

 private:
  int fd_;
};

inline std::string LittleEndian(uint64_t value, size_t bytes) {
  return {reinterpret_cast<const char*>(&value), bytes};
}

inline std::string NpyBytes(const std::string& header, const std::string& data, char version = 1) {
  return std::string("\x93NUMPY") + version + '\0' +
         LittleEndian(header.size(), version == 1 ? 2 : 4) + header + data;
}

inline std::string NpyDict(const std::string& descr, const std::string& shape,
                           bool fortran = false) {
  return "{'descr': '" + descr + "', 'fortran_order': " + (fortran ? "True" : "False") +
         ", 'shape': " + shape + ", }\n";
}

inline std::string SafetensorsBytes(const std::string& header, const std::string& data) {
  return LittleEndian(header.size(), 8) + header + data;
}

}  // namespace warpline

#endif  // WARPLINE_TESTS_TENSOR_MEMORY_FILE_H_
