#include "tests/client/server_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "absl/synchronization/mutex.h"

namespace warpline {

ServerProcess::ServerProcess(std::vector<std::string> flags, std::string listen)
    : flags_(std::move(flags)), address_(std::move(listen)) {
  // As docs/cpp.md advises. Every test starts a server before it touches gRPC.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  Start();
}

ServerProcess::~ServerProcess() { Stop(SIGKILL); }

void ServerProcess::Start() {
  const std::string program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("warpline-server");
  std::vector<const char*> arguments = {
      program.c_str(), "--backend", "cpu", "--log-level", "error", "--listen", address_.c_str()};
  for (const std::string& flag : flags_) arguments.push_back(flag.c_str());
  arguments.push_back(nullptr);

  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) throw std::runtime_error("pipe failed");
  pid_ = fork();
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDOUT_FILENO);
    execv(program.c_str(), const_cast<char**>(arguments.data()));
    _exit(127);
  }
  close(ends[1]);
  output_ = ends[0];

  std::string line;
  for (char next = 0; read(output_, &next, 1) == 1 && next != '\n';) line += next;
  constexpr std::string_view kReady = "listening on ";
  if (!line.starts_with(kReady)) throw std::runtime_error(program + " did not start: " + line);
  address_ = line.substr(kReady.size());
}

void ServerProcess::Stop(int signal) {
  if (pid_ <= 0) return;
  kill(pid_, signal);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
  close(output_);
}

void ServerProcess::Freeze() const {
  kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void ServerProcess::Thaw() const { kill(pid_, SIGCONT); }

}  // namespace warpline
