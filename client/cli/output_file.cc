#include "client/cli/output_file.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <random>

#include "absl/strings/str_cat.h"

namespace warpline::cli {
namespace {

// A signal handler can reach nothing but a global.
std::atomic<const char*> remove_on_signal = nullptr;

void RemoveAndDie(int signal) {
  if (const char* path = remove_on_signal) unlink(path);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

OutputFile::~OutputFile() {
  if (file_ != nullptr) std::fclose(file_);
  if (!partial_.empty()) unlink(partial_.c_str());
  remove_on_signal = nullptr;
}

absl::Status OutputFile::Open() {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::file_status existing = fs::status(path_, error);
  if (fs::exists(existing) && !fs::is_regular_file(existing)) {
    file_ = std::fopen(path_.c_str(), "we");
    return file_ != nullptr ? absl::OkStatus() : Failure();
  }
  destination_ = fs::exists(existing) ? fs::canonical(path_, error).string() : path_;
  partial_ = fs::path(destination_)
                 .replace_filename(absl::StrCat(".warpline-", absl::Hex(std::random_device()())));
  remove_on_signal = partial_.c_str();
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE, SIGXFSZ}) {
    // What nohup or a shell's `&` ignores stays ignored.
    if (std::signal(signal, RemoveAndDie) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
  file_ = std::fopen(partial_.c_str(), "wxe");
  if (file_ == nullptr) return Failure();
  if (fs::exists(existing)) fs::permissions(partial_, existing.permissions(), error);
  return absl::OkStatus();
}

absl::Status OutputFile::Write(absl::string_view bytes) {
  return std::fwrite(bytes.data(), 1, bytes.size(), file_) == bytes.size() ? absl::OkStatus()
                                                                           : Failure();
}

absl::Status OutputFile::Commit() {
  if (std::fclose(std::exchange(file_, nullptr)) != 0) return Failure();
  if (!partial_.empty() && std::rename(partial_.c_str(), destination_.c_str()) != 0) {
    return Failure();
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Failure() const {
  const int error = errno;
  return absl::ErrnoToStatus(error, path_ + ": cannot write");
}

}  // namespace warpline::cli
