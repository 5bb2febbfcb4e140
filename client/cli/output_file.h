#ifndef WARPLINE_CLIENT_CLI_OUTPUT_FILE_H_
#define WARPLINE_CLIENT_CLI_OUTPUT_FILE_H_

#include <cstdio>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace warpline::cli {

// A file that appears whole or not at all: an error or a signal that ends the process leaves
// `path` as it was. A pipe or a device is simply written to. At most one may be open at a time.
class OutputFile {
 public:
  explicit OutputFile(std::string path) : path_(std::move(path)) {}
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  absl::Status Open();
  absl::Status Write(absl::string_view bytes);
  absl::Status Commit();

 private:
  absl::Status Failure() const;

  const std::string path_;
  std::string destination_;  // `path_` with links followed.
  std::string partial_;      // Empty when writing in place.
  std::FILE* file_ = nullptr;
};

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_OUTPUT_FILE_H_
