#ifndef WARPLINE_CLIENT_CLI_LOAD_H_
#define WARPLINE_CLIENT_CLI_LOAD_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/commands.h"
#include "warpline/types.h"

namespace warpline::cli {

// Makes call number `index` and waits for it. Each caller has its own, and its own thread.
using Caller = std::function<absl::StatusOr<Timing>(int64_t index)>;

// Starts call number `index`. `done` runs on another thread.
using CallDone = std::function<void(const absl::StatusOr<Timing>&)>;
using AsyncCaller = std::function<void(int64_t index, CallDone done)>;

struct LoadResult {
  // The value that `fraction` of the latencies do not exceed. There must be at least one.
  double Percentile(double fraction) const;

  std::vector<double> latencies_us;  // Of the calls that succeeded, in ascending order.
  Timing sums;                       // Over the same calls, as is `late_us`.
  double late_us = 0;                // From when a call was due until a caller was free to make it.
  int64_t errors = 0;
  absl::Status first_error;
  int64_t unsent = 0;  // Due before the time ran out, but never made.
  double seconds = 0;
};

// At a fixed rate, latency counts from when a call was due, so a server cannot hide a stall by
// holding its callers up. An error during the warm-up fails the run.
absl::StatusOr<LoadResult> RunLoad(const BenchFlags& flags, const std::vector<Caller>& callers);
// A closed loop, in which each caller starts its next call from the last one's callback.
absl::StatusOr<LoadResult> RunLoad(const BenchFlags& flags,
                                   const std::vector<AsyncCaller>& callers);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_LOAD_H_
