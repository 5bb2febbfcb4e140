#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <span>

#include "server/base/errors.h"
#include "server/engine/budget.h"
#include "server/store/arena.h"

namespace warpline::server {
namespace {

// Each granule of a model memory holds the number of the range that wrote it.
TEST(Arena, GrantsWhateverFitsAndKeepsEveryRangesContentThroughCompaction) {
  constexpr int64_t kGranules = 64;
  constexpr int64_t kGranule = Arena::kGranule;
  Arena arena(kGranules * kGranule);
  std::vector<int> memory(kGranules, -1);
  std::map<int, std::unique_ptr<Arena::Range>> live;
  std::mt19937 random(1);
  const auto granules_of = [&](const Arena::Range& range) {
    return std::span(memory).subspan(range.offset() / kGranule, range.bytes() / kGranule);
  };
  int compactions = 0;
  for (int step = 0; step < 5000; ++step) {
    if (!live.empty() && random() % 3 == 0) {
      const auto gone = std::next(live.begin(), random() % live.size());
      std::ranges::fill(granules_of(*gone->second), -1);
      live.erase(gone);
      continue;
    }
    const int64_t bytes = random() % (12 * kGranule);
    const int64_t count = Arena::Footprint(bytes) / kGranule;
    const bool low = random() % 2 == 0;
    const auto first = std::search_n(memory.begin(), memory.end(), count, -1);
    const auto last = std::search_n(memory.rbegin(), memory.rend(), count, -1);
    auto range = arena.Allocate(bytes, low ? Arena::End::kLow : Arena::End::kHigh);
    ASSERT_EQ(range != nullptr, std::ranges::count(memory, -1) >= count);
    if (range == nullptr) continue;
    ASSERT_EQ(range->placed(), first != memory.end());
    if (range->placed()) {
      ASSERT_EQ(range->offset() / kGranule,
                low ? first - memory.begin() : memory.rend() - last - count);
    }
    compactions += range->placed() ? 0 : 1;
    for (const Arena::Move& move : arena.Compact()) {
      for (int64_t i = 0; i < move.bytes / kGranule; ++i) {
        memory[move.to / kGranule + i] = std::exchange(memory[move.from / kGranule + i], -1);
      }
    }
    ASSERT_EQ(std::ranges::count(granules_of(*range), -1), count);
    std::ranges::fill(granules_of(*range), step);
    live[step] = std::move(range);
    for (const auto& [number, one] : live) {
      ASSERT_EQ(std::ranges::count(granules_of(*one), number), one->bytes() / kGranule);
    }
    ASSERT_EQ(arena.used(), (kGranules - std::ranges::count(memory, -1)) * kGranule);
  }
  EXPECT_GT(compactions, 100);
}

TEST(Arena, SpareRangesTakeOnlyFreeRoomAndAreLostOnlyToACompactionThatNeedsIt) {
  constexpr int64_t kGranule = Arena::kGranule;
  Arena arena(10 * kGranule);
  const auto firm = arena.Allocate(3 * kGranule, Arena::End::kLow);
  auto older = arena.AllocateSpare(3 * kGranule);
  const auto newer = arena.AllocateSpare(2 * kGranule);
  EXPECT_EQ(arena.AllocateSpare(3 * kGranule), nullptr);
  EXPECT_EQ(arena.Allocate(8 * kGranule, Arena::End::kLow), nullptr);

  const auto upload = arena.Allocate(5 * kGranule, Arena::End::kLow);
  ASSERT_NE(upload, nullptr);
  EXPECT_FALSE(upload->placed());
  EXPECT_TRUE(older->placed());  // A launch may still be reading it.
  const std::vector<Arena::Move> moves = arena.Compact();
  EXPECT_TRUE(older->lost());
  ASSERT_EQ(moves.size(), 1);
  EXPECT_EQ(moves[0].from, 6 * kGranule);
  EXPECT_EQ(newer->offset(), 3 * kGranule);
  EXPECT_EQ(upload->offset(), 5 * kGranule);
  older = nullptr;
  EXPECT_EQ(arena.used(), 8 * kGranule);
  EXPECT_EQ(arena.spare(), 2 * kGranule);
}

TEST(Budget, GreedyConnectionsAlwaysLeaveRoomForANewcomer) {
  Budget budget(1000, "--flag", "bytes");
  std::vector<Budget::Lease> leases;
  for (const auto& [connection, used] : {std::pair{"a", 500}, {"b", 750}, {"c", 870}}) {
    absl::StatusOr<Budget::Lease> lease;
    while ((lease = budget.Take(connection, 10)).ok()) leases.push_back(*lease);
    EXPECT_EQ(budget.used(), used);
    EXPECT_TRUE(IsRetryable(lease.status()));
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
