#ifndef WARPLINE_CLIENT_CLI_SLABS_H_
#define WARPLINE_CLIENT_CLI_SLABS_H_

#include <algorithm>
#include <cstdint>
#include <deque>
#include <future>
#include <utility>

#include "absl/status/statusor.h"
#include "client/cli/console.h"
#include "tensor/status_macros.h"

namespace warpline::cli {

struct Slab {
  int64_t first = 0;
  int64_t rows = 0;
};

// Takes `rows` rows through a bounded amount of memory, of which each needs `row_bytes`.
// `compute(Slab)` returns a StatusOr and runs on other threads, so that reading, calling and
// writing overlap. `emit` gets the results in order, on this thread. Zero rows make one empty slab.
template <typename Compute, typename Emit>
absl::Status ForEachSlab(const char* label, int64_t rows, int64_t row_bytes, const Compute& compute,
                         const Emit& emit) {
  constexpr int64_t kSlabBytes = int64_t{32} << 20;
  constexpr int64_t kMaxSlabRows = 1 << 16;
  constexpr size_t kInFlight = 3;
  const int64_t slab_rows =
      std::clamp<int64_t>(kSlabBytes / std::max<int64_t>(row_bytes, 1), 1, kMaxSlabRows);

  Progress progress(label, rows, row_bytes);
  std::deque<std::pair<Slab, std::future<decltype(compute(Slab()))>>> running;
  int64_t next = 0;
  do {
    while (running.empty() || (next < rows && running.size() < kInFlight)) {
      const Slab slab = {next, std::min(slab_rows, rows - next)};
      running.emplace_back(slab, std::async(std::launch::async, compute, slab));
      next += slab.rows;
    }
    WARPLINE_ASSIGN_OR_RETURN(auto result, running.front().second.get());
    WARPLINE_RETURN_IF_ERROR(emit(std::move(result)));
    const Slab done = running.front().first;
    progress.Reach(done.first + done.rows);
    running.pop_front();
  } while (!running.empty() || next < rows);
  return absl::OkStatus();
}

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_SLABS_H_
