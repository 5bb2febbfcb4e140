// The contract of GEMM, held against every back end.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "tensor/half.h"
#include "tests/kernels/gemm/harness.h"
#include "tests/support/gpu.h"

namespace warpline::testing {
namespace {

constexpr DType kOperandTypes[] = {DType::kF16, DType::kBF16};
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Shape {
  int64_t m;
  int64_t n;
  int64_t k;
};

class GemmTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() != "Cpu") WARPLINE_NEEDS_GPU();
    backend_ = GetParam() == "Cpu" ? GemmBackend::Cpu(3) : GemmBackend::Cuda(GetParam() == "Cuda");
  }

  void Check(const Shape& shape, DType dtype, const ResultLayout& layout = {}) {
    const Operand a = Operand::Random(dtype, shape.m, shape.k, ++seed_);
    const Operand b = Operand::Random(dtype, shape.n, shape.k, ++seed_);
    ExpectProduct(backend_->Multiply(a, b, layout), a, b);
  }

  // The product of two rows, zero-filled to a size at which cuBLASLt may be chosen.
  float Dot(DType dtype, std::vector<float> left, std::vector<float> right, bool f32 = false) {
    left.resize(512);
    right.resize(512);
    return backend_
        ->Multiply(Operand::Of(dtype, {200, left}), Operand::Of(dtype, {256, right}), {.f32 = f32})
        .values.back();
  }

  std::unique_ptr<GemmBackend> backend_;
  uint32_t seed_ = 0;
};

INSTANTIATE_TEST_SUITE_P(Backends, GemmTest, ::testing::Values("Cpu", "Cuda", "CudaOwnKernel"),
                         [](const auto& info) { return info.param; });

TEST_P(GemmTest, MatchesFloat64AtTheEdgesOfTiles) {
  for (const Shape& shape : {Shape{1, 1, 1},
                             {1, 7, 3},
                             {3, 9, 15},
                             {16, 8, 16},
                             {15, 65, 2600},
                             {17, 33, 1025},
                             {33, 130, 1096},
                             {64, 64, 64},
                             {97, 129, 584}}) {
    for (const DType dtype : kOperandTypes) {
      Check(shape, dtype);
      Check(shape, dtype, {.f32 = true, .spare_columns = 3, .spare_rows = 2});
    }
  }
}

TEST_P(GemmTest, MatchesFloat64AtRandomShapes) {
  std::mt19937 random(7);
  const auto up_to = [&](double limit) {
    return static_cast<int64_t>(std::pow(limit, std::uniform_real_distribution()(random)));
  };
  for (int i = 0; i < 120; ++i) {
    const int64_t k = i % 3 == 0 ? up_to(1500) : 8 * up_to(200);
    Check({up_to(300), up_to(3000), k}, kOperandTypes[random() % 2],
          {random() % 2 == 0, up_to(9) - 1, up_to(70) - 1});
  }
}

TEST_P(GemmTest, MatchesFloat64AtRealShapes) {
  Check({2, 4096, 4096}, DType::kF16);
  Check({9, 5120, 2048}, DType::kBF16);
  Check({3, 50257, 768}, DType::kF16, {.f32 = true, .spare_columns = 47});
}

TEST_P(GemmTest, MatchesFloat64WhenOneDimensionIsHuge) {
  Check({2, 1 << 20, 8}, DType::kF16);
  Check({40, 20001, 200}, DType::kBF16);
  Check({70001, 5, 24}, DType::kF16);
  Check({2'000'000, 1, 1}, DType::kF16);
  Check({9, 9, (1 << 20) - 1}, DType::kF16, {.f32 = true});
}

TEST_P(GemmTest, MatchesFloat64AtTheLongestSumsInF32) {
  for (const int64_t k : {14336, 16384}) Check({16, 256, k}, DType::kF16, {.f32 = true});
}

// The sums climb to about K / 2 and come back to nothing. Constant operands make every rounding
// lean the same way, and a second half of -1 and 0 has no roundings to cancel those of the first.
TEST_P(GemmTest, LongSumsThatCancelDoNotDrift) {
  std::mt19937 random(5);
  std::uniform_real_distribution<float> near_one(0.5, 1);
  for (const int64_t k : {16386, 28672, 32768, 65536, 300002, 1 << 20}) {
    for (const DType dtype : kOperandTypes) {
      const auto rounded = [&](float value) {
        return HalfToFloat(dtype, FloatToHalf(dtype, value));
      };
      for (const bool constant : {false, true}) {
        std::vector<float> left(k);
        std::vector<float> mirrored(k);
        double sum = 0;
        for (int64_t i = 0; i < k / 2; ++i) {
          left[i] = left[k / 2 + i] = rounded(constant ? 0.973F : near_one(random));
          mirrored[i] = rounded(constant ? 0.911F : near_one(random));
          mirrored[k / 2 + i] = -mirrored[i];
          sum += double{left[i]} * mirrored[i];
        }
        std::vector<float> exact_left = left;
        std::vector<float> exact_right = mirrored;
        for (int64_t i = 0; i < k / 2; ++i) {
          exact_left[k / 2 + i] = 1;
          exact_right[k / 2 + i] = i + 1 < sum ? -1 : 0;
        }
        const Operand a = Operand::Of(dtype, {left, exact_left});
        const Operand b = Operand::Of(dtype, {mirrored, exact_right});
        ExpectProduct(backend_->Multiply(a, b, {.f32 = true}), a, b);
      }
    }
  }
}

TEST_P(GemmTest, EmptyDimensionsGiveZerosOrNothing) {
  for (const Shape& shape : {Shape{5, 7, 0}, {2'000'000, 1, 0}, {0, 64, 64}, {5, 0, 64}}) {
    Check(shape, DType::kF16, {.spare_columns = 2});
    Check(shape, DType::kBF16, {.f32 = true});
  }
}

TEST_P(GemmTest, BitsDoNotDependOnOtherRowsOrColumns) {
  std::mt19937 random(11);
  for (const int64_t k : {1160, 333, 16400}) {
    for (const DType dtype : kOperandTypes) {
      const Operand a = Operand::Random(dtype, 150, k, 1);
      const Operand b = Operand::Random(dtype, 200, k, 2);
      const bool f32 = dtype == DType::kBF16 || k != 1160;
      const Product whole = backend_->Multiply(a, b, {.f32 = f32});
      for (const int64_t rows : {1, 2, 7, 16, 17, 40, 64, 65, 131}) {
        const int64_t row = random() % (a.rows - rows);
        const int64_t column = random() % 2 * (random() % b.rows);
        const int64_t columns = b.rows - column;
        const Product part =
            backend_->Multiply(a.Rows(row, rows), b.Rows(column, columns), {f32, 0, rows % 5});
        EXPECT_EQ(part.Bits(), whole.Block(row, rows, column, columns).Bits())
            << rows << "x" << columns << "x" << k << " " << DTypeName(dtype);
      }
    }
  }
}

TEST_P(GemmTest, OnlyTheFinalRoundingOverflows) {
  EXPECT_EQ(Dot(DType::kF16, {65504, 15}, {1, 1}), 65504);
  EXPECT_EQ(Dot(DType::kF16, {65504, 16}, {1, 1}), kInfinity);
  EXPECT_EQ(Dot(DType::kF16, {300}, {-300}), -kInfinity);
  EXPECT_EQ(Dot(DType::kF16, {300}, {-300}, true), -90000);
  EXPECT_EQ(Dot(DType::kF16, {300, 300, 1}, {300, -300, 5}), 5);
  EXPECT_EQ(Dot(DType::kBF16, {0x1p100F}, {0x1p27F}), 0x1p127F);
  EXPECT_EQ(Dot(DType::kBF16, {0x1p100F}, {0x1p28F}, true), kInfinity);
}

TEST_P(GemmTest, KeepsSubnormalsAndRoundsTiesToEven) {
  EXPECT_EQ(Dot(DType::kF16, {0x1p-24F}, {3}), 0x3p-24F);
  EXPECT_EQ(Dot(DType::kF16, {0x1p-24F}, {0x1p-24F}, true), 0x1p-48F);
  EXPECT_EQ(Dot(DType::kF16, {2048, 1}, {1, 1}), 2048);
  EXPECT_EQ(Dot(DType::kF16, {2048, 3}, {1, 1}), 2052);
  EXPECT_EQ(Dot(DType::kBF16, {256, 3}, {1, 1}), 260);
}

TEST_P(GemmTest, NanAndInfinityStayInTheirRowAndColumn) {
  for (const DType dtype : kOperandTypes) {
    const Operand a = Operand::Of(dtype, {{1, 2, 3}, {std::nanf(""), 0, 0}, {4, 5, 6}});
    const Operand b = Operand::Of(dtype, {{1, 1, 1}, {kInfinity, 0, 0}});
    const std::vector<float> c = backend_->Multiply(a, b).values;
    EXPECT_EQ((std::vector{c[0], c[1], c[4], c[5]}),
              (std::vector{6.F, kInfinity, 15.F, kInfinity}));
    EXPECT_TRUE(std::isnan(c[2]) && std::isnan(c[3]));
  }
}

TEST_P(GemmTest, LongSumsKeepInfinitiesAndOverflow) {
  for (const int64_t k : {28672, 53248, 70000}) {
    const auto row = [k](float first, float middle) {
      std::vector<float> values(k, 1);
      values.front() = first;
      values[k / 2] = middle;
      return values;
    };
    const Operand a = Operand::Of(DType::kBF16, {row(1, 1)});
    const Operand b = Operand::Of(
        DType::kBF16, {row(kInfinity, 1), row(1, -kInfinity), row(0x1p127F, 0x1p127F),
                       row(-0x1p127F, -0x1p127F), row(0x1p127F, 1), row(kInfinity, -kInfinity)});
    std::vector<float> c = backend_->Multiply(a, b, {.f32 = true}).values;
    EXPECT_TRUE(std::isnan(c.back()));
    c.pop_back();
    EXPECT_EQ(c, (std::vector{kInfinity, -kInfinity, kInfinity, -kInfinity, 0x1p127F})) << k;
  }
}

}  // namespace
}  // namespace warpline::testing
