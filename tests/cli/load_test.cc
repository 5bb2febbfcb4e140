#include "client/cli/load.h"

#include <gtest/gtest.h>

#include <atomic>
#include <numeric>

#include "absl/time/clock.h"

namespace warpline::cli {
namespace {

TEST(Load, MakesExactlyTheCallsAskedForAndCountsFailures) {
  std::atomic<int> made = 0;
  const Caller call = [&](int64_t index) -> absl::StatusOr<Timing> {
    ++made;
    if (index % 10 == 9) return absl::UnavailableError("gone");
    return Timing{.kernel_us = 2};
  };
  const LoadResult result = RunLoad({.count = 100, .warmup = 2}, {call, call, call}).value();
  EXPECT_EQ(made, 106);
  EXPECT_EQ(result.latencies_us.size(), 90);
  EXPECT_EQ(result.errors, 10);
  EXPECT_EQ(result.first_error.message(), "gone");
  EXPECT_EQ(result.sums.kernel_us, 180);
}

TEST(Load, ChainsOfCallbacksMakeExactlyTheCallsAskedFor) {
  std::atomic<int> made = 0;
  const AsyncCaller call = [&](int64_t index, const CallDone& done) {
    ++made;
    done(index % 10 == 9 ? absl::StatusOr<Timing>(absl::UnavailableError("gone")) : Timing());
  };
  const LoadResult result = RunLoad({.count = 100, .warmup = 2}, std::vector(3, call)).value();
  EXPECT_EQ(made, 106);
  EXPECT_EQ(result.latencies_us.size(), 90);
  EXPECT_EQ(result.errors, 10);
}

TEST(Load, AFailedWarmUpFailsTheRun) {
  const Caller call = [](int64_t /*index*/) { return absl::NotFoundError("no weights"); };
  EXPECT_TRUE(absl::IsNotFound(RunLoad({.count = 100}, {call, call}).status()));
}

// These are lower bounds, which a slow machine cannot break.
TEST(Load, AtAFixedRateAStallCountsAgainstEveryCallThatItHeldUp) {
  const Caller stalls_once = [](int64_t index) {
    if (index == 0) absl::SleepFor(absl::Milliseconds(50));
    return Timing();
  };
  const LoadResult all =
      RunLoad({.rate = 1000, .count = 10, .warmup = 0}, std::vector<Caller>{stalls_once}).value();
  EXPECT_GE(all.latencies_us.front(), 40'000);

  const auto cut =
      RunLoad({.rate = 1000, .seconds = 0.04, .warmup = 0}, std::vector<Caller>{stalls_once})
          .value();
  EXPECT_GE(cut.unsent, 39);
}

TEST(Load, PercentilesAreByNearestRank) {
  LoadResult result = {.latencies_us = std::vector<double>(1000)};
  std::iota(result.latencies_us.begin(), result.latencies_us.end(), 1);
  EXPECT_EQ(result.Percentile(0.5), 500);
  EXPECT_EQ(result.Percentile(0.99), 990);
  EXPECT_EQ(result.Percentile(0.999), 999);
  EXPECT_EQ(result.Percentile(1), 1000);
}

}  // namespace
}  // namespace warpline::cli
