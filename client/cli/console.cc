#include "client/cli/console.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace warpline::cli {
namespace {

bool OnTerminal() { return isatty(STDERR_FILENO) == 1; }

const char* EraseLine() { return OnTerminal() ? "\r\033[K" : ""; }

}  // namespace

void Note(const std::string& message) {
  absl::FPrintF(stderr, "%swarpline: %s\n", EraseLine(), message);
}

std::string BytesText(double bytes) {
  if (bytes < 1024) return absl::StrFormat("%.0f B", bytes);
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    bytes /= 1024;
    if (bytes < 1024) return absl::StrFormat("%.1f %s", bytes, unit);
  }
  return absl::StrFormat("%.1f TiB", bytes / 1024);
}

std::string MicrosText(double micros) {
  if (micros < 1e3) return absl::StrFormat("%.1f us", micros);
  if (micros < 1e6) return absl::StrFormat("%.2f ms", micros / 1e3);
  return absl::StrFormat("%.2f s", micros / 1e6);
}

std::string SecondsText(double seconds) {
  for (const auto& [length, unit] : {std::pair(86400, 'd'), {3600, 'h'}, {60, 'm'}}) {
    if (seconds >= 2 * length) return absl::StrFormat("%.0f%c", std::floor(seconds / length), unit);
  }
  return absl::StrFormat("%.0fs", std::floor(seconds));
}

Progress::Progress(std::string label, int64_t rows, int64_t row_bytes)
    : label_(std::move(label)), rows_(rows), row_bytes_(row_bytes), start_(absl::Now()) {}

Progress::~Progress() { std::fputs(EraseLine(), stderr); }

void Progress::Reach(int64_t rows) {
  constexpr int kWidth = 24;
  const std::scoped_lock lock(mutex_);
  done_ = std::max(done_, rows);
  const absl::Time now = absl::Now();
  if (done_ == 0 || now - drawn_ < absl::Milliseconds(100) || !OnTerminal()) return;
  drawn_ = now;
  const double fraction = static_cast<double>(done_) / rows_;
  const double seconds = absl::ToDoubleSeconds(now - start_);
  absl::FPrintF(stderr, "%s%s [%-*s] %3.0f%%  %s/s  %.0f s left", EraseLine(), label_, kWidth,
                std::string(static_cast<size_t>(fraction * kWidth), '#'), 100 * fraction,
                BytesText(done_ / seconds * row_bytes_), seconds / fraction - seconds);
}

}  // namespace warpline::cli
