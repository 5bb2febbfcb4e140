// What the CPU kernels promise across threads and instruction sets.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/gemm/round.h"
#include "tensor/half.h"
#include "tests/kernels/gemm/harness.h"

namespace warpline::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename Body>
void ForEachInstructionSet(const Body& body) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(CpuGemmTest, BitsDoNotDependOnThreadsOrInstructionSet) {
  for (const auto& [dtype, m, k] : {std::tuple(DType::kF16, 101, 1100),
                                    {DType::kBF16, 101, 1100},
                                    {DType::kF16, 7, 16403},
                                    {DType::kBF16, 7, 16403}}) {
    const Operand a = Operand::Random(dtype, m, k, 1);
    Operand b = Operand::Random(dtype, 70, k, 2);
    b.bits[5] = FloatToHalf(dtype, -kInfinity);
    const Product expected = GemmBackend::Cpu(1)->Multiply(a, b, {.f32 = true});
    ForEachInstructionSet([&] {
      EXPECT_EQ(GemmBackend::Cpu(4)->Multiply(a, b, {.f32 = true}).Bits(), expected.Bits());
    });
  }
}

TEST(RoundToHalfTest, RoundsAroundEveryHalfValueAsTheScalarDoes) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    std::vector<float> values = {kInfinity, -kInfinity, std::nanf("")};
    for (uint32_t bits = 0; bits < 0xffff; ++bits) {
      const float low = HalfToFloat(dtype, bits);
      const float high = HalfToFloat(dtype, bits + 1);
      if (!std::isfinite(low) || !std::isfinite(high)) continue;
      const float tie = low + (high - low) / 2;
      values.insert(values.end(), {low, std::nextafter(tie, low), tie, std::nextafter(tie, high)});
    }
    std::vector<uint16_t> expected(values.size());
    for (size_t i = 0; i < values.size(); ++i) expected[i] = FloatToHalf(dtype, values[i]);
    ForEachInstructionSet([&] {
      std::vector<uint16_t> rounded(values.size());
      EXPECT_EQ(kernels::RoundToHalf(values, dtype, rounded.data()), std::nullopt);
      EXPECT_EQ(rounded, expected);
    });
  }
}

TEST(RoundToHalfTest, NamesTheFirstFiniteValueThatDoesNotFit) {
  for (const auto& [dtype, limit] :
       {std::pair(DType::kF16, 65520.0F), {DType::kBF16, std::bit_cast<float>(0x7f7f8000)}}) {
    for (const int64_t at : {0, 17, 63, 68}) {
      std::vector<float> values(70, std::nextafter(limit, 0.0F));
      std::vector<uint16_t> rounded(values.size());
      EXPECT_EQ(kernels::RoundToHalf(values, dtype, rounded.data()), std::nullopt);
      values[at] = -limit;
      values.back() = limit;
      EXPECT_EQ(kernels::RoundToHalf(values, dtype, rounded.data()), at);
    }
  }
}

}  // namespace
}  // namespace warpline::testing
