// The decisions around the CUDA kernels, with injected values. Nothing here needs a GPU.
#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <vector>

#include "kernels/gemm/mma/tiling.h"
#include "kernels/gemm/plan/cache.h"
#include "kernels/gemm/plan/cublas.h"
#include "kernels/gemm/plan/planner.h"

namespace warpline::kernels {
namespace {

constexpr int kOurs = -1;

GemmArgs Shape(int64_t m, int64_t n = 4096) { return {.m = m, .n = n, .k = 4096, .c_stride = n}; }
GemmPlan Numbered(uint64_t number) { return CublasPlan{{{number}}}; }
int Number(const GemmPlan& plan) { return plan.has_value() ? plan->algorithm.data[0] : kOurs; }

TEST(HasFaultyAlgorithmTest, OnlyOnTensorMemoryGpusWithAnAffectedCublas) {
  for (const size_t affected : {120800, 120901, 130000, 130100, 130201}) {
    EXPECT_TRUE(HasFaultyAlgorithm(10, affected));
    EXPECT_TRUE(HasFaultyAlgorithm(11, affected));
    EXPECT_FALSE(HasFaultyAlgorithm(9, affected));
    EXPECT_FALSE(HasFaultyAlgorithm(12, affected));
  }
  for (const size_t sound : {120604, 130300, 140000}) EXPECT_FALSE(HasFaultyAlgorithm(10, sound));
}

void ExpectTilingFits(int64_t m, int64_t n, const DeviceLimits& limits, Variant variant) {
  const Tiling tiling = ChooseTiling(m, n, limits, variant);
  EXPECT_TRUE(tiling.shared_bytes() <= limits.shared_bytes && tiling.warp().ExistsAs(variant) &&
              tiling.warps_down * tiling.warps_across <= kMaxMultiplyingWarps &&
              (tiling.warp().rows < kGroupRows || tiling.warps_across == kGroupWarps) &&
              (limits.has_groups || !tiling.warp().needs_group()) && tiling.stages >= 2 &&
              tiling.stages <= kMaxStages && DivideUp(n, tiling.columns()) <= 65535)
      << m << "x" << n << " with " << limits.shared_bytes << " bytes";
}

TEST(ChooseTilingTest, FitsTheDevice) {
  for (const DeviceLimits limits : {DeviceLimits{132, 232448, true, true},
                                    {148, 232448},
                                    {108, 166912},
                                    {14, 166912},
                                    {58, 101376}}) {
    for (int64_t m = 1; m < 3000 && !HasFailure(); m += m / 16 + 1) {
      for (int64_t n = 1; n <= 1 << 20; n += n / 8 + 1) {
        for (const Variant variant : {Variant::kPlain, Variant::kConditional, Variant::kCarried,
                                      Variant::kCarriedOften, Variant::kF64}) {
          ExpectTilingFits(m, n, limits, variant);
        }
      }
    }
  }
}

TEST(BucketOfTest, CutsEveryMIntoNarrowRanges) {
  for (int64_t m = 1; m < 20000; ++m) {
    const RowBucket bucket = BucketOf(m);
    ASSERT_TRUE(bucket.first <= m && m <= bucket.last) << m;
    ASSERT_EQ(BucketOf(bucket.last).first, bucket.first) << m;
    ASSERT_LT(bucket.last - bucket.first, std::max<int64_t>(8, m / 15)) << m;
  }
}

// Our kernel takes one unit of time. Padding to 64 rows halves an algorithm's time.
class ScriptedTrials : public Trials {
 public:
  struct Behaviour {
    float time;
    int64_t differs_at_m = 0;
    bool fails = false;
  };

  ScriptedTrials(std::vector<Behaviour> script, int64_t room)
      : script_(std::move(script)), room_(room) {}

 private:
  absl::StatusOr<int64_t> Prepare(const GemmArgs& /*shape*/) override { return room_; }

  absl::StatusOr<float> Time(const GemmPlan& plan, const GemmArgs& shape) override {
    EXPECT_LE(shape.m, room_);
    if (plan.has_value() && script_[Number(plan)].fails) return absl::InternalError("refused");
    const float disturbance = ++launches_ % 5 == 0 ? 10 : 0;
    if (!plan.has_value()) return 1 + disturbance;
    EXPECT_LE(plan->padded_rows, room_);
    return script_[Number(plan)].time / (plan->padded_rows == 64 ? 2 : 1) + disturbance;
  }

  absl::StatusOr<uint64_t> Digest(const GemmPlan& plan, const GemmArgs& shape) override {
    EXPECT_LE(shape.m, room_);
    if (!plan.has_value()) return shape.m;
    if (script_[Number(plan)].fails) return absl::InternalError("refused");
    return script_[Number(plan)].differs_at_m == shape.m ? 0 : shape.m;
  }

  std::vector<Behaviour> script_;
  int64_t room_;
  int launches_ = 0;
};

int Choose(int64_t m, const std::vector<ScriptedTrials::Behaviour>& script, int64_t room = 1000) {
  std::vector<cublasLtMatmulAlgo_t> algorithms(script.size());
  for (size_t i = 0; i < script.size(); ++i) algorithms[i] = Numbered(i)->algorithm;
  ScriptedTrials trials(script, room);
  return Number(ChoosePlan(Shape(m), [&](const GemmArgs&) { return algorithms; }, trials).value());
}

TEST(ChoosePlanTest, TakesTheFastestDespiteDisturbance) {
  EXPECT_EQ(Choose(20, {{0.9}, {2}, {0.7}, {0.8}, {3}, {4}, {5}, {6}}), 2);
}

TEST(ChoosePlanTest, KeepsOurKernelUnlessBeaten) {
  EXPECT_EQ(Choose(20, {{1.1}, {2}}), kOurs);
  EXPECT_EQ(Choose(20, {{0.99}}), kOurs);
  EXPECT_EQ(Choose(20, {}), kOurs);
}

TEST(ChoosePlanTest, PassesOverOtherBitsAtTheShapeOrEitherEndOfItsBucket) {
  for (const int64_t m : {17, 20, 24}) EXPECT_EQ(Choose(20, {{0.5, m}, {0.9}}), 1);
}

TEST(ChoosePlanTest, PassesOverAlgorithmsThatFail) {
  EXPECT_EQ(Choose(20, {{.time = 0.5, .fails = true}, {0.9}}), 1);
}

TEST(ChoosePlanTest, PadsOnlyWithinTheCallersRowsAndItsOwn) {
  const auto suggest = [](const GemmArgs&) { return std::vector{Numbered(0)->algorithm}; };
  for (const auto& [capacity, room, pads] :
       {std::tuple(64, 64, true), {500, 100, true}, {63, 500, false}, {500, 63, false}}) {
    GemmArgs shape = Shape(20);
    shape.row_capacity = capacity;
    ScriptedTrials trials({{1.5}}, room);
    const GemmPlan plan = ChoosePlan(shape, suggest, trials).value();
    EXPECT_EQ(plan.value_or(CublasPlan{}).padded_rows, pads ? 64 : 0);
  }
}

TEST(ExactPlannerTest, TimesABucketOnceAndChecksEachOfItsSizes) {
  int suggestions = 0;
  const auto suggest = [&](const GemmArgs&) {
    ++suggestions;
    return std::vector{Numbered(0)->algorithm};
  };
  ScriptedTrials trials({{.time = 0.5, .differs_at_m = 19}}, /*room=*/22);
  ExactPlanner planner;
  for (const auto& [m, expected] : {std::pair(20, 0), {19, kOurs}, {18, 0}, {23, kOurs}}) {
    GemmArgs shape = Shape(m);
    shape.row_capacity = 64;
    const GemmPlan plan = planner.Choose(shape, suggest, trials).value();
    EXPECT_EQ(Number(plan), expected) << m;
    EXPECT_EQ(plan.value_or(CublasPlan{}).padded_rows, 0);
  }
  EXPECT_EQ(suggestions, 1);
}

TEST(ExactPlannerTest, ItsCacheKeepsAPlanForEachM) {
  PlanCache cache(
      4, [](const GemmArgs& shape) { return Numbered(shape.m); }, PlanCache::Rows::kExact);
  for (const int m : {17, 18}) EXPECT_EQ(Number(cache.Find(Shape(m))), kOurs);
  cache.AwaitAll();
  for (const int m : {17, 18}) EXPECT_EQ(Number(cache.Find(Shape(m))), m);
}

TEST(ChoosePlanTest, StaysWithinTheRoomForTrials) {
  EXPECT_EQ(Choose(5000, {{0.5}}, 100), 0);
  EXPECT_EQ(Choose(5000, {{0.5}}, 0), kOurs);
}

TEST(PlanCacheTest, ServesOurKernelWhilePlanning) {
  std::latch may_finish(1);
  PlanCache cache(2, [&](const GemmArgs& shape) {
    may_finish.wait();
    return Numbered(shape.n);
  });
  for (const int64_t n : {64, 65, 66, 64}) EXPECT_EQ(Number(cache.Find(Shape(1, n))), kOurs);
  may_finish.count_down();
  EXPECT_EQ(Number(cache.Await(Shape(1, 66)).value()), 66);
  EXPECT_EQ(Number(cache.Find(Shape(8, 66))), 66);
}

TEST(PlanCacheTest, PlansEachBucketLayoutAndTypeOnce) {
  std::atomic<int> made = 0;
  PlanCache cache(16, [&](const GemmArgs&) { return Numbered(made++); });
  std::vector<GemmArgs> shapes(8, Shape(8));
  shapes[1].m = 9;
  shapes[2].n = 64;
  shapes[3].k = 64;
  shapes[4].c_stride = 5000;
  shapes[5].operand = DType::kBF16;
  shapes[6].result = DType::kF32;
  shapes[7].row_capacity = 64;
  for (int i = 0; i < 16; ++i) EXPECT_EQ(Number(cache.Await(shapes[i % 8]).value()), i % 8);
}

TEST(PlanCacheTest, ForgetsTheShapeUsedLongestAgo) {
  std::vector<int64_t> planned;
  PlanCache cache(2, [&](const GemmArgs& shape) {
    planned.push_back(shape.n);
    return GemmPlan();
  });
  for (const int64_t n : {1, 2, 1, 3, 1, 2}) EXPECT_TRUE(cache.Await(Shape(1, n)).ok());
  EXPECT_EQ(planned, (std::vector<int64_t>{1, 2, 3, 2}));
}

TEST(PlanCacheTest, AOneOffUsesAPlanButNeverAsksForOne) {
  std::vector<int64_t> planned;
  PlanCache cache(2, [&](const GemmArgs& shape) {
    planned.push_back(shape.n);
    return Numbered(shape.n);
  });
  const auto find_one_off = [&](int64_t n) {
    GemmArgs shape = Shape(1, n);
    shape.one_off = true;
    return Number(cache.Find(shape));
  };
  ASSERT_TRUE(cache.Await(Shape(1, 64)).ok());
  for (int64_t n = 100; n < 110; ++n) EXPECT_EQ(find_one_off(n), kOurs);
  EXPECT_EQ(find_one_off(64), 64);
  // Shapes are planned in order, so any that was queued would come before this one.
  ASSERT_TRUE(cache.Await(Shape(1, 65)).ok());
  EXPECT_EQ(planned, (std::vector<int64_t>{64, 65}));
}

TEST(PlanCacheTest, AFailureLeavesOurKernel) {
  PlanCache cache(2, [](const GemmArgs&) { return absl::ResourceExhaustedError("no memory"); });
  EXPECT_EQ(cache.Await(Shape(1)).status().message(), "no memory");
  EXPECT_EQ(Number(cache.Find(Shape(1))), kOurs);
}

}  // namespace
}  // namespace warpline::kernels
