// What the commands say on standard error. Standard output is for results alone.
#ifndef WARPLINE_CLIENT_CLI_CONSOLE_H_
#define WARPLINE_CLIENT_CLI_CONSOLE_H_

#include <cstdint>
#include <mutex>
#include <string>

#include "absl/time/time.h"

namespace warpline::cli {

// Prints one message, in the place of the progress bar if there is one.
void Note(const std::string& message);

// "32.0 MiB".
std::string BytesText(double bytes);

// "85.2 us", "1.25 ms".
std::string MicrosText(double micros);

// "45s", "12m", "3h", "20d": the whole number of the largest unit that gives at least 2.
std::string SecondsText(double seconds);

// A bar that shows only on a terminal, and is erased on destruction. Thread-safe.
class Progress {
 public:
  Progress(std::string label, int64_t rows, int64_t row_bytes);
  ~Progress();

  // Says that this many rows are done. The bar never goes back.
  void Reach(int64_t rows);

 private:
  const std::string label_;
  const int64_t rows_;
  const int64_t row_bytes_;
  const absl::Time start_;
  std::mutex mutex_;
  int64_t done_ = 0;
  absl::Time drawn_ = absl::InfinitePast();
};

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_CONSOLE_H_
