#ifndef WARPLINE_CLIENT_CLI_WATCHDOG_H_
#define WARPLINE_CLIENT_CLI_WATCHDOG_H_

#include "absl/time/time.h"

namespace warpline::cli {

// Ends the process with `exit_status` if it is still running a moment after `timeout`. Calls keep
// the deadline themselves; this covers the rest, such as a pipe that nobody reads or a slow disk.
void StartWatchdog(absl::Duration timeout, int exit_status);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_WATCHDOG_H_
