#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "absl/strings/match.h"
#include "server/engine/budget.h"
#include "server/store/arena.h"

namespace warpline::server {
namespace {

TEST(Arena, AgreesWithABitmapOverRandomUse) {
  constexpr int64_t kGranules = 64;
  Arena arena(kGranules * Arena::kGranule);
  std::vector<bool> taken(kGranules);
  std::vector<std::pair<int64_t, int64_t>> live;
  std::mt19937 random(1);
  for (int step = 0; step < 5000; ++step) {
    if (!live.empty() && random() % 2 == 0) {
      std::swap(live[random() % live.size()], live.back());
      const auto [offset, bytes] = live.back();
      live.pop_back();
      arena.Free(offset, bytes);
      std::fill_n(taken.begin() + offset / Arena::kGranule,
                  Arena::Footprint(bytes) / Arena::kGranule, false);
      continue;
    }
    const int64_t bytes = random() % (12 * Arena::kGranule);
    const int64_t count = Arena::Footprint(bytes) / Arena::kGranule;
    const bool low = random() % 2 == 0;
    const auto first = std::search_n(taken.begin(), taken.end(), count, false);
    const auto last = std::search_n(taken.rbegin(), taken.rend(), count, false);
    const std::optional<int64_t> offset =
        arena.Allocate(bytes, low ? Arena::End::kLow : Arena::End::kHigh);
    ASSERT_EQ(offset.has_value(), first != taken.end());
    if (!offset) continue;
    const int64_t granule = low ? first - taken.begin() : taken.rend() - last - count;
    ASSERT_EQ(*offset, granule * Arena::kGranule);
    std::fill_n(taken.begin() + granule, count, true);
    live.emplace_back(*offset, bytes);
    ASSERT_EQ(arena.used(), std::count(taken.begin(), taken.end(), true) * Arena::kGranule);
  }
}

TEST(Budget, GreedyConnectionsAlwaysLeaveRoomForANewcomer) {
  Budget budget(1000, "--flag", "bytes");
  std::vector<Budget::Lease> leases;
  for (const auto& [connection, used] : {std::pair{"a", 500}, {"b", 750}, {"c", 870}}) {
    absl::StatusOr<Budget::Lease> lease;
    while ((lease = budget.Take(connection, 10)).ok()) leases.push_back(*lease);
    EXPECT_EQ(budget.used(), used);
    EXPECT_TRUE(absl::EndsWith(lease.status().message(), "try again"));
  }
  leases.clear();
  EXPECT_EQ(budget.used(), 0);
}

TEST(Budget, WhatCanNeverFitIsNotWorthARetry) {
  Budget budget(1000, "--flag", "bytes");
  EXPECT_TRUE(budget.Take("a", 500).ok());
  EXPECT_EQ(
      budget.Take("a", 501).status(),
      absl::ResourceExhaustedError(
          "the request needs 501 bytes, but one request may have 500, which is half of --flag"));
}

}  // namespace
}  // namespace warpline::server
