#include "client/cli/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/cli/numbers.h"

namespace warpline::cli {
namespace {

namespace fs = std::filesystem;

// A signal handler can reach nothing but a global.
std::atomic<const char*> remove_on_signal = nullptr;

void RemoveAndDie(int signal) {
  OutputFile::RemovePartial();
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

absl::Status CannotWrite(const std::string& name) {
  const int error = errno;
  return absl::ErrnoToStatus(error, name + ": cannot write");
}

absl::Status Refuse(const std::string& out, const std::string& cause) {
  return absl::InvalidArgumentError(absl::StrCat("--out ", out, ": ", cause));
}

// Follows links one at a time, to stop at a descriptor of this process. Opening /dev/stdout anew
// would lose the position in the file behind it, and the shell's `>>`.
Destination FollowLinks(const std::string& out) {
  constexpr int kMaxLinks = 40;
  if (out == "-") return {.name = out, .fd = STDOUT_FILENO};
  std::error_code error;
  fs::path path = fs::absolute(out, error);
  for (int links = 0; links < kMaxLinks; ++links) {
    if (fs::equivalent(path.parent_path(), "/proc/self/fd", error)) {
      return {
          .name = out, .path = path, .fd = ParseNumber<int>(path.filename().string()).value_or(-1)};
    }
    const fs::path next = fs::read_symlink(path, error);
    if (error) break;
    path = path.parent_path() / next;
  }
  return {.name = out, .path = path};
}

// It follows links as far as the path exists.
fs::path Canonical(const fs::path& path) {
  std::error_code error;
  const fs::path canonical = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : canonical;
}

// The name that was typed and the file that it leads to must not promise different things.
absl::Status ChooseFormat(Destination& destination) {
  std::string chosen;
  for (const fs::path path : {destination.name, destination.path}) {
    const std::string extension = absl::AsciiStrToLower(path.extension().string());
    if (extension.empty()) continue;
    if (!chosen.empty() && extension != chosen) {
      return Refuse(destination.name, "is a link to " + path.string() + ", of another format");
    }
    if (extension != ".npy" && extension != ".safetensors") {
      return Refuse(destination.name,
                    "cannot write " + extension + " files; end the name in .npy or .safetensors");
    }
    chosen = extension;
  }
  destination.safetensors = chosen == ".safetensors";
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Destination> Destination::Resolve(const std::string& out,
                                                 const std::vector<InputPath>& inputs) {
  Destination destination = FollowLinks(out);
  struct stat file = {};
  const bool exists = (destination.fd >= 0 ? fstat(destination.fd, &file)
                                           : stat(destination.path.c_str(), &file)) == 0;
  if (!exists && errno != ENOENT) return CannotWrite(out);
  for (const InputPath& input : inputs) {
    struct stat other = {};
    if (exists && stat(input.path.c_str(), &other) == 0 && other.st_dev == file.st_dev &&
        other.st_ino == file.st_ino) {
      return Refuse(out, absl::StrCat("is the same file as ", input.flag, " ", input.path,
                                      ", which would be lost; write the result elsewhere"));
    }
    if (!exists && !input.path.empty() && Canonical(input.path) == Canonical(destination.path)) {
      return Refuse(out, absl::StrCat("would become a part of the checkpoint of ", input.flag,
                                      "; write the result elsewhere"));
    }
  }
  if (S_ISBLK(file.st_mode)) return Refuse(out, "is a disk; name a file");
  if (destination.fd >= 0 && isatty(destination.fd) == 1) {
    return Refuse(out, "is a terminal, and the result is binary; redirect it or name a file");
  }
  // Renaming over a file needs no right to write it, so a read-only file has to be asked about.
  if (exists && destination.fd < 0 && access(destination.path.c_str(), W_OK) != 0) {
    return CannotWrite(out);
  }
  // A pipe or a device keeps nothing under its name, so any name will do.
  absl::Status format = ChooseFormat(destination);
  if (!format.ok() && (!exists || S_ISREG(file.st_mode))) return format;
  return destination;
}

void OutputFile::RemovePartial() {
  if (const char* path = remove_on_signal) unlink(path);
}

OutputFile::~OutputFile() {
  if (file_ != nullptr) std::fclose(file_);
  RemovePartial();
  remove_on_signal = nullptr;
}

absl::Status OutputFile::Start() {
  if (file_ != nullptr) {
    const bool emptied = partial_.empty() ||
                         (std::fseek(file_, 0, SEEK_SET) == 0 && ftruncate(fileno(file_), 0) == 0);
    return emptied ? absl::OkStatus() : CannotWrite(destination_.name);
  }
  std::error_code error;
  const fs::file_status existing = fs::status(destination_.path, error);
  if (destination_.fd >= 0) {
    file_ = fdopen(fcntl(destination_.fd, F_DUPFD_CLOEXEC, 0), "w");
  } else if (fs::exists(existing) && !fs::is_regular_file(existing)) {
    file_ = std::fopen(destination_.path.c_str(), "we");
  } else {
    partial_ = fs::path(destination_.path)
                   .replace_filename(absl::StrCat(".warpline-", absl::Hex(std::random_device()())));
    remove_on_signal = partial_.c_str();
    for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE, SIGXFSZ}) {
      // What nohup or a shell's `&` ignores stays ignored.
      if (std::signal(signal, RemoveAndDie) == SIG_IGN) std::signal(signal, SIG_IGN);
    }
    file_ = std::fopen(partial_.c_str(), "wxe");
    if (file_ != nullptr && fs::exists(existing)) {
      fs::permissions(partial_, existing.permissions(), error);
    }
  }
  return file_ != nullptr ? absl::OkStatus() : CannotWrite(destination_.name);
}

absl::Status OutputFile::Write(absl::string_view bytes) {
  written_ = true;
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_) == bytes.size()) return absl::OkStatus();
  return CannotWrite(destination_.name);
}

absl::Status OutputFile::Commit() {
  if (std::fclose(std::exchange(file_, nullptr)) != 0 ||
      (!partial_.empty() && std::rename(partial_.c_str(), destination_.path.c_str()) != 0)) {
    return CannotWrite(destination_.name);
  }
  return absl::OkStatus();
}

}  // namespace warpline::cli
