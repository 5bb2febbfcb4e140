#include "tensor/shape.h"

#include <gtest/gtest.h>

namespace warpline {
namespace {

TEST(ShapeText, ShowsAtMostEightDimensions) {
  EXPECT_EQ(ShapeText({}), "[]");
  EXPECT_EQ(ShapeText({8, 4096}), "[8, 4096]");
  EXPECT_EQ(ShapeText({1, 2, 3, 4, 5, 6, 7, 8, 9}), "[1, 2, 3, 4, 5, 6, 7, 8, ...]");
}

TEST(TensorBytes, MultipliesSizesByTheElement) {
  EXPECT_EQ(*TensorBytes(DType::kF16, {8, 4096}), 65536);
  EXPECT_EQ(*TensorBytes(DType::kF64, {}), 8);
  EXPECT_EQ(*TensorBytes(DType::kF32, {0, 128256}), 0);
  EXPECT_EQ(*TensorBytes(DType::kF32, {16800, 128256}), 8'618'803'200);
}

TEST(TensorBytes, RefusesNegativeAndOverflowingSizes) {
  EXPECT_EQ(TensorBytes(DType::kF32, {-2, -2}).status().message(),
            "shape [-2, -2] has a negative size");
  EXPECT_FALSE(TensorBytes(DType::kF32, {0, -1}).ok());
  EXPECT_TRUE(TensorBytes(DType::kF16, {INT64_MAX / 2}).ok());
  EXPECT_FALSE(TensorBytes(DType::kF16, {INT64_MAX / 2 + 1}).ok());
  EXPECT_FALSE(TensorBytes(DType::kF32, {int64_t{1} << 32, int64_t{1} << 32}).ok());
}

}  // namespace
}  // namespace warpline
