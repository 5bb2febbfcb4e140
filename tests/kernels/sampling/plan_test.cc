// The GPU's plans, which need no GPU to check.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "kernels/sampling/cuda_plan.h"
#include "tests/kernels/sampling/random_rows.h"

namespace warpline::kernels::sampling {
namespace {

RowParams RandomParams(int32_t vocabulary, Random& random) {
  const auto maybe = [&](int32_t most, int32_t unset) {
    return random() % 2 == 0 ? static_cast<int32_t>(random() % (most + 1)) : unset;
  };
  return {.top_k = maybe(std::min(vocabulary - 1, 9000), 0),
          .top_logprobs = maybe(1, -1),
          .edit_count = maybe(100, 0),
          .list_size = maybe(kMaxListSize, -1)};
}

void ExpectToFit(const SampleArgs& args, const Needs& needs, const Plan& plan,
                 const Limits& limits) {
  const auto bytes = [&](Leg leg) {
    return LayoutOf(args.vocabulary, needs, plan, leg).shared_bytes();
  };
  const bool relay = !limits.has_clusters() && plan.blocks_per_row > 1;
  ASSERT_LE(bytes(relay ? Leg::kScout : Leg::kWhole), limits.shared_bytes);
  ASSERT_LE(bytes(relay ? Leg::kFinish : Leg::kWhole), limits.shared_bytes);
}

TEST(SamplingPlan, EveryLaunchFitsEveryGpu) {
  Random random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    SCOPED_TRACE(trial);
    const Limits limits = {.multiprocessors = static_cast<int>(1 + random() % 170),
                           .shared_bytes = kLeastSharedBytes + trial % 3 * (64 << 10),
                           .cluster_blocks = std::array{1, 8, 16}[random() % 3]};
    const auto vocabulary = static_cast<int32_t>(
        trial % 5 == 0 ? kMaxVocabulary : 1 + random() % (kMaxVocabulary >> random() % 8));
    std::vector<RowParams> rows(1 + random() % (1 << random() % 9),
                                RandomParams(vocabulary, random));
    rows.back() = RandomParams(vocabulary, random);
    const SampleArgs args = {.kind = InputKind::kLogits,
                             .rows = std::ssize(rows),
                             .vocabulary = vocabulary,
                             .params = rows.data(),
                             .host_params = rows.data()};
    const Needs wanted = NeedsOf(args);
    const Plan plan = FitPlan(ChoosePlan(args, wanted, limits), vocabulary, wanted, limits);
    const Needs needs = NeedsOf(args, plan.defers_raw);
    ASSERT_NO_FATAL_FAILURE(ExpectToFit(args, needs, plan, limits));
    if (needs.second_launch) {
      ASSERT_NO_FATAL_FAILURE(ExpectToFit(args, NeedsOfSecondLaunch(args), plan, limits));
    }

    ASSERT_TRUE(std::has_single_bit(static_cast<uint32_t>(plan.blocks_per_row)));
    ASSERT_LE(plan.blocks_per_row, limits.has_clusters() ? limits.cluster_blocks : kMaxScouts);
    ASSERT_LT((plan.blocks_per_row - 1) * kTile, vocabulary) << "a block has no tile";
    if (limits.has_clusters()) {
      ASSERT_LE(MaxTiles(vocabulary), plan.blocks_per_row * kMaxTilesPerBlock);
    }
    ASSERT_EQ(plan.candidates % 4, 0);
    ASSERT_GE(plan.candidates, kMaxListSize + 4);
  }
}

}  // namespace
}  // namespace warpline::kernels::sampling
