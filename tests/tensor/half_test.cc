#include "tensor/half.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "tensor/file/convert.h"

namespace warpline {
namespace {

struct Format {
  // The value of a positive pattern, from IEEE 754's definition. That of infinity is the next
  // power of two, which is what rounding measures against.
  double Value(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits - (exponent << fraction_bits);
    return std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }

  DType dtype;
  int fraction_bits;
  int bias;
  int infinity;
};

class HalfTest : public testing::TestWithParam<Format> {};

TEST_P(HalfTest, EveryFinitePatternWidensExactlyAndComesBack) {
  const Format format = GetParam();
  for (int bits = 0; bits < format.infinity; ++bits) {
    for (const int sign : {0, 0x8000}) {
      const float value = HalfToFloat(format.dtype, sign | bits);
      ASSERT_EQ(std::abs(value), format.Value(bits));
      ASSERT_EQ(std::signbit(value), sign != 0);
      ASSERT_EQ(FloatToHalf(format.dtype, value), sign | bits);
    }
  }
}

TEST_P(HalfTest, EveryTieRoundsToEvenAndItsNeighboursToNearest) {
  const Format format = GetParam();
  for (int bits = 0; bits < format.infinity; ++bits) {
    const auto tie = static_cast<float>((format.Value(bits) + format.Value(bits + 1)) / 2);
    ASSERT_EQ(FloatToHalf(format.dtype, tie), bits + bits % 2);
    ASSERT_EQ(FloatToHalf(format.dtype, std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(FloatToHalf(format.dtype, -std::nextafter(tie, INFINITY)), 0x8000 | (bits + 1));
  }
}

// Going through the nearest f32 would put both neighbours on the tie.
TEST_P(HalfTest, ADoubleIsRoundedOnce) {
  const Format format = GetParam();
  for (int bits = 0; bits + 1 < format.infinity; ++bits) {
    const double tie = (format.Value(bits) + format.Value(bits + 1)) / 2;
    const double values[] = {std::nextafter(tie, 0.0), tie, std::nextafter(tie, 2 * tie)};
    uint16_t rounded[3];
    ASSERT_FALSE(ConvertFloats(DType::kF64, values, 3, format.dtype, rounded));
    ASSERT_EQ(rounded[0], bits);
    ASSERT_EQ(rounded[1], bits + bits % 2);
    ASSERT_EQ(rounded[2], bits + 1);
  }
}

TEST_P(HalfTest, InfinityAndNanStayWhatTheyAre) {
  const Format format = GetParam();
  EXPECT_EQ(HalfToFloat(format.dtype, format.infinity), INFINITY);
  EXPECT_EQ(FloatToHalf(format.dtype, -INFINITY), 0x8000 | format.infinity);
  EXPECT_EQ(FloatToHalf(format.dtype, std::numeric_limits<float>::max()), format.infinity);
  EXPECT_TRUE(std::isnan(HalfToFloat(format.dtype, format.infinity + 1)));
  for (const uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    EXPECT_GT(FloatToHalf(format.dtype, std::bit_cast<float>(nan)) & 0x7fff, format.infinity);
  }
}

INSTANTIATE_TEST_SUITE_P(, HalfTest,
                         testing::Values(Format{DType::kF16, 10, 15, 0x7c00},
                                         Format{DType::kBF16, 7, 127, 0x7f80}),
                         [](const auto& test) { return DTypeName(test.param.dtype); });

}  // namespace
}  // namespace warpline
