#include "client/cli/lines.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

#include "absl/strings/str_format.h"

namespace warpline::cli {
namespace {

std::string Printed(float value) { return LinesOf(TopResult{{7}, {value}}, 1).text; }

TEST(Lines, FloatsAreAsPrintfGivesThem) {
  std::vector<float> values = {0, INFINITY, 1234567.125F, 1234567.375F};  // The last two are ties.
  for (int exponent = -5; exponent <= 10; ++exponent) {
    const auto power = static_cast<float>(std::pow(10.0, exponent));
    values.insert(values.end(),
                  {std::nextafter(power, 0.0F), power, std::nextafter(power, INFINITY)});
  }
  std::mt19937 random(1);
  std::uniform_int_distribution<uint32_t> bits(std::bit_cast<uint32_t>(1e-5F),
                                               std::bit_cast<uint32_t>(1e11F));
  for (int i = 0; i < 50'000; ++i) {
    values.push_back(std::bit_cast<float>(bits(random) & (~0U << (i % 24))));
  }
  for (const float value : values) {
    ASSERT_EQ(Printed(value), absl::StrFormat("7=%.9g\n", value));
    ASSERT_EQ(Printed(-value), absl::StrFormat("7=%.9g\n", -value));
  }
  EXPECT_EQ(Printed(-NAN), "7=nan\n");
}

}  // namespace
}  // namespace warpline::cli
