// A head's bias, scale and cap, on both back ends.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/head/cpu.h"
#include "tensor/half.h"
#include "tests/support/gpu.h"

#ifdef WARPLINE_CUDA
#include "kernels/cuda/owners.h"
#include "kernels/head/cuda.h"
#endif

namespace warpline::kernels {
namespace {

constexpr float kPoison = -77;

// The distance from `exact`, in units of the last place of an f32 of its size.
double Ulps(float value, double exact) {
  return std::abs(value - exact) / std::ldexp(1.0, std::max(std::ilogb(exact), -126) - 23);
}

// Every f32 from `first` up to `last`, which are positive.
std::vector<float> Between(float first, float last) {
  std::vector<float> values(std::bit_cast<uint32_t>(last) - std::bit_cast<uint32_t>(first) + 1);
  for (uint32_t i = 0; i < values.size(); ++i) {
    values[i] = std::bit_cast<float>(std::bit_cast<uint32_t>(first) + i);
  }
  return values;
}

class HeadTest : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) WARPLINE_NEEDS_GPU();
  }

  // Runs `args` from `sums` to `logits`, which may be the same.
  template <typename Result>
  void Run(LogitsArgs args, const std::vector<float>& bias, const std::vector<float>& sums,
           std::vector<Result>& logits) {
    args.head.bias = bias.empty() ? nullptr : bias.data();
    args.sums = sums.data();
    args.logits = logits.data();
    if (!GetParam()) return LogitsOnCpu(args, pool_);
#ifdef WARPLINE_CUDA
    std::vector<DeviceMemory> owned;
    const auto upload = [&]<typename T>(const std::vector<T>& from) {
      void* to = owned.emplace_back(AllocateDevice(from.size() * sizeof(T)).value()).get();
      EXPECT_EQ(cudaMemcpy(to, from.data(), from.size() * sizeof(T), cudaMemcpyDefault),
                cudaSuccess);
      return static_cast<T*>(to);
    };
    const bool in_place = args.sums == args.logits;
    if (!bias.empty()) args.head.bias = upload(bias);
    args.logits = upload(logits);
    args.sums = in_place ? static_cast<float*>(args.logits) : upload(sums);
    ASSERT_EQ(LaunchLogits(args, nullptr), absl::OkStatus());
    ASSERT_EQ(
        cudaMemcpy(logits.data(), args.logits, logits.size() * sizeof(Result), cudaMemcpyDefault),
        cudaSuccess);
#endif
  }

  std::vector<float> Logits(std::vector<float> sums, float scale, float cap) {
    Run({.head = {.scale = scale, .cap = cap}, .rows = 1, .columns = std::ssize(sums)}, {}, sums,
        sums);
    return sums;
  }

  ThreadPool pool_{2};
};

INSTANTIATE_TEST_SUITE_P(, HeadTest, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "Cuda" : "Cpu"; });

// Each step of the routine keeps order by construction, except where the exponent's whole part
// steps up. With this cap the exponent is the sum itself, so these are all the places where it
// does.
TEST_P(HeadTest, NeverFallsFromOneFloatToTheNext) {
  for (int exponent = -3; exponent < 5; ++exponent) {
    const float first = std::ldexp(1.0F, exponent);
    const std::vector<float> logits = Logits(Between(first, 2 * first), 1, 2 * M_LOG2E);
    ASSERT_TRUE(std::ranges::is_sorted(logits)) << "from " << first;
  }
}

// A GPU divides by steps of its own, whose rounding could be wrong for a single float.
TEST_P(HeadTest, GivesTheBitsOfPlainDivisionForEveryFloatOfARange) {
  const std::vector<float> sums = Between(7, 14);
  const std::vector<float> logits = Logits(sums, 1, 30);
  const ScaleAndCap finish({.cap = 30});
  for (size_t i = 0; i < sums.size(); ++i) ASSERT_EQ(logits[i], finish(sums[i])) << sums[i];
}

TEST_P(HeadTest, KeepsOrderAndStaysWithinTheCapAtAnySize) {
  std::vector<float> sums;
  for (uint32_t bits = 0x7f7fffff; bits < 0x80000000; bits -= 40009)
    sums.push_back(-std::bit_cast<float>(bits));
  for (size_t i = sums.size(); i-- > 0;) sums.push_back(-sums[i]);
  for (const float scale : {FLT_TRUE_MIN, 0.0625F, 1.0F, 3.3F, FLT_MAX}) {
    for (const float cap : {FLT_TRUE_MIN, 1e-30F, 30.0F, FLT_MAX}) {
      const std::vector<float> logits = Logits(sums, scale, cap);
      ASSERT_TRUE(std::ranges::is_sorted(logits)) << scale << ", " << cap;
      for (size_t i = 0; i < sums.size(); ++i) {
        ASSERT_LE(std::abs(logits[i]), cap);
        ASSERT_EQ(logits[i], HeadLogit({.scale = scale, .cap = cap}, sums[i], 0));
      }
    }
  }
}

TEST_P(HeadTest, IsWithinSixUnitsOfFloat64) {
  std::mt19937 random(1);
  const auto power_within = [&](float low, float high) {
    return std::exp2(std::uniform_real_distribution(low, high)(random));
  };
  for (int round = 0; round < 200; ++round) {
    const float cap = round % 2 == 0 ? power_within(0, 7) : power_within(-100, 100);
    const float scale = round % 3 == 0 ? 1 : power_within(-8, 8);
    std::vector<float> sums(10000);
    for (float& sum : sums) {
      sum =
          power_within(round % 4 == 0 ? -110 : -12, 5) * cap / scale * (random() % 2 == 0 ? 1 : -1);
    }
    const std::vector<float> logits = Logits(sums, scale, cap);
    for (size_t i = 0; i < sums.size(); ++i) {
      ASSERT_LE(Ulps(logits[i], cap * std::tanh(double{scale} * sums[i] / cap)), 6)
          << sums[i] << " with scale " << scale << " and cap " << cap;
    }
  }
}

TEST_P(HeadTest, PassesWhatIsNotFiniteThrough) {
  for (const float cap : {0.0F, 30.0F}) {
    const std::vector<float> logits = Logits({NAN, INFINITY, -INFINITY, 0, FLT_MAX}, 2, cap);
    EXPECT_TRUE(std::isnan(logits[0]));
    EXPECT_EQ(std::vector(logits.begin() + 1, logits.end()),
              (std::vector<float>{INFINITY, -INFINITY, 0, cap == 0 ? INFINITY : cap}));
  }
}

TEST_P(HeadTest, WritesEachLogitRoundedOnceAndNothingElse) {
  std::mt19937 random(2);
  std::normal_distribution<float> normal(0, 20);
  for (const auto& [rows, columns] : {std::pair(1, 1), {3, 20001}, {700, 31}, {0, 5}, {5, 0}}) {
    for (const float cap : {0.0F, 30.0F}) {
      std::vector<float> bias(columns);
      std::vector<float> sums(rows * (columns + 3) + 1);
      for (float& value : bias) value = normal(random);
      for (float& value : sums) value = normal(random);
      std::vector<float> expected(rows * (columns + 1) + 1, kPoison);
      for (int i = 0; i < rows * columns; ++i) {
        const float biased = sums[i + i / columns * 3] + bias[i % columns];
        expected[i + i / columns] =
            cap == 0 ? biased * 0.3F : HeadLogit({.scale = 0.3F, .cap = cap}, biased, 0);
      }
      LogitsArgs args = {.head = {.scale = 0.3F, .cap = cap},
                         .sums_stride = columns + 3,
                         .logits_stride = columns + 1,
                         .rows = rows,
                         .columns = columns};
      std::vector<float> logits(expected.size(), kPoison);
      Run(args, bias, sums, logits);
      EXPECT_EQ(logits, expected);
      for (const DType dtype : {DType::kF16, DType::kBF16}) {
        args.result = dtype;
        std::vector<uint16_t> halves(expected.size(), FloatToHalf(dtype, kPoison));
        Run(args, bias, sums, halves);
        for (size_t i = 0; i < halves.size(); ++i)
          ASSERT_EQ(halves[i], FloatToHalf(dtype, expected[i]));
      }
    }
  }
}

}  // namespace
}  // namespace warpline::kernels
