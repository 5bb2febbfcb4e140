#ifndef WARPLINE_CLIENT_CLI_OUTPUT_FILE_H_
#define WARPLINE_CLIENT_CLI_OUTPUT_FILE_H_

#include <cstdio>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace warpline::cli {

// A file that the command reads, or another of the same checkpoint, and the flag that named it.
struct InputPath {
  const char* flag;
  std::string path;
};

// Where an --out leads, and in which format.
struct Destination {
  // Refuses a name that promises another format, and any of `inputs` by whatever path.
  static absl::StatusOr<Destination> Resolve(const std::string& out,
                                             const std::vector<InputPath>& inputs);

  std::string name;  // As the user typed it.
  std::string path;  // With links followed.
  int fd = -1;       // For `-`, /dev/stdout and the like, which are written where they stand.
  bool safetensors = false;
};

// A file that appears whole or not at all: an error or a signal that ends the process leaves the
// destination as it was. A descriptor, a pipe or a device is simply written to. At most one may be
// open at a time.
class OutputFile {
 public:
  explicit OutputFile(Destination destination) : destination_(std::move(destination)) {}
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  const Destination& destination() const { return destination_; }

  // Opens the file, or discards what has been written so far. Not once exposed().
  absl::Status Start();
  absl::Status Write(absl::string_view bytes);
  absl::Status Commit();

  // Whether anything has been written that cannot be taken back.
  bool exposed() const { return written_ && partial_.empty(); }

  // For a process that is about to end without running destructors. Safe in a signal handler.
  static void RemovePartial();

 private:
  const Destination destination_;
  std::string partial_;  // Empty when writing in place.
  std::FILE* file_ = nullptr;
  bool written_ = false;
};

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_OUTPUT_FILE_H_
