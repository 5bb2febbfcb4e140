#include "client/cli/watchdog.h"

#include <poll.h>
#include <unistd.h>

#include <string_view>
#include <thread>

#include "absl/time/clock.h"
#include "client/cli/output_file.h"

namespace warpline::cli {

void StartWatchdog(absl::Duration timeout, int exit_status) {
  // Time for a call that expires to report it, with its cause.
  constexpr absl::Duration kGrace = absl::Milliseconds(700);
  if (timeout == absl::InfiniteDuration()) return;
  std::thread([=] {
    absl::SleepFor(timeout + kGrace);
    OutputFile::RemovePartial();
    // Standard error may be the very pipe that is stuck.
    constexpr std::string_view kMessage =
        "warpline: the command's deadline passed (see --timeout)\n";
    if (pollfd error = {.fd = STDERR_FILENO, .events = POLLOUT}; poll(&error, 1, 0) > 0) {
      [[maybe_unused]] const ssize_t written =
          write(STDERR_FILENO, kMessage.data(), kMessage.size());
    }
    _exit(exit_status);
  }).detach();
}

}  // namespace warpline::cli
