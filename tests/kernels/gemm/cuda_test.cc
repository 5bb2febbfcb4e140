// What only a GPU can show: tilings, cuBLASLt beside our kernel, and trials.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <thread>
#include <vector>

#include "kernels/gemm/mma/gemm.h"
#include "kernels/gemm/plan/cublas.h"
#include "kernels/gemm/plan/trial_kernels.h"
#include "kernels/gemm/plan/trials.h"
#include "tests/kernels/gemm/device.h"
#include "tests/kernels/gemm/harness.h"
#include "tests/support/gpu.h"

namespace warpline::testing {
namespace {

using kernels::CudaGemm;
using kernels::DeviceMemory;
using kernels::GemmArgs;

class CudaGemmTest : public ::testing::Test {
 protected:
  void SetUp() override { WARPLINE_NEEDS_GPU(); }
};

// An f32 product of operands that are on the device already.
template <typename Gemm>
Product Multiply(Gemm& gemm, const TestLane& lane, GemmArgs args) {
  Product product{DType::kF32, args.n, std::vector<float>(args.m * args.n, std::nanf(""))};
  const DeviceMemory c = lane.Upload(product.values.data(), product.values.size() * 4);
  args.result = DType::kF32;
  args.c = c.get();
  args.c_stride = args.n;
  args.row_capacity = args.m;
  EXPECT_EQ(gemm.Run(args, lane.workspace(), lane.stream()), absl::OkStatus());
  lane.Copy(product.values.data(), c.get(), product.values.size() * 4);
  return product;
}

DeviceMemory Upload(const TestLane& lane, const Operand& operand) {
  return lane.Upload(operand.bits.data(), operand.bits.size() * 2);
}

// Claiming fewer multiprocessors makes a small product take the tilings of large ones.
void ExpectSameBitsFromEveryTiling(DType dtype, int64_t k) {
  const Operand a = Operand::Random(dtype, 130, k, 1);
  const Operand b = Operand::Random(dtype, 250, k, 2);
  const Product whole = GemmBackend::Cuda(false)->Multiply(a, b, {.f32 = true});
  ExpectProduct(whole, a, b);
  const TestLane lane;
  const DeviceMemory left = Upload(lane, a);
  const DeviceMemory right = Upload(lane, b);
  const kernels::Variant variant = kernels::VariantFor(k);
  std::set<std::tuple<int, int, int, int>> seen;
  kernels::DeviceLimits limits = kernels::CurrentDeviceLimits().value();
  for (limits.multiprocessors = 1; limits.multiprocessors < 10; ++limits.multiprocessors) {
    const kernels::MmaGemm gemm = kernels::MmaGemm::Create(limits).value();
    for (const auto& [m, n] : {std::pair(3, 141),
                               {20, 141},
                               {50, 141},
                               {130, 250},
                               {130, 141},
                               {3, 125},
                               {20, 125},
                               {50, 125}}) {
      const auto [kernel, down, across, stages] = kernels::ChooseTiling(m, n, limits, variant);
      if (!seen.emplace(kernel, down, across, stages).second) continue;
      const GemmArgs args{
          .operand = dtype, .a = left.get(), .b = right.get(), .m = m, .n = n, .k = k};
      EXPECT_EQ(Multiply(gemm, lane, args).Bits(), whole.Block(0, m, 0, n).Bits())
          << "kernel " << kernel << " with " << down << "x" << across << " warps";
    }
  }
  // Some tilings need more shared memory than the smallest cards have.
  const bool has_widest = limits.has_groups && variant == kernels::Variant::kPlain;
  EXPECT_GE(seen.size(), limits.shared_bytes < 128 << 10 ? 14 : has_widest ? 16 : 15);
}

TEST_F(CudaGemmTest, EveryTilingGivesTheSameBits) {
  ExpectSameBitsFromEveryTiling(DType::kF16, 1288);
  ExpectSameBitsFromEveryTiling(DType::kBF16, 1283);
}

TEST_F(CudaGemmTest, EveryTilingCarriesAlike) {
  ExpectSameBitsFromEveryTiling(DType::kBF16, kernels::kMaxF32SumK + 8);
  ExpectSameBitsFromEveryTiling(DType::kF16, kernels::kMaxF32SumK + 1);
}

TEST_F(CudaGemmTest, EveryTilingCarriesOftenAlike) {
  ExpectSameBitsFromEveryTiling(DType::kBF16, kernels::kMaxCarriedK + 1);
  ExpectSameBitsFromEveryTiling(DType::kF16, kernels::kMaxCarriedK + 8);
}

TEST_F(CudaGemmTest, EveryTilingSumsAlikeInF64) {
  ExpectSameBitsFromEveryTiling(DType::kBF16, kernels::kMaxOftenCarriedK + 8);
  ExpectSameBitsFromEveryTiling(DType::kF16, kernels::kMaxOftenCarriedK + 1);
}

// With constant operands, every truncation leans the same way. Only half of K is filled, since a
// sum needs the other half to cancel, and one that does not cancel is allowed 1% of its size.
double WorstErrorOfConstants(int64_t k) {
  const int64_t terms = k / 2;
  constexpr int kConstants = 128;
  const auto constant = [](int i) { return 1 - i * 0x1p-11; };
  std::vector<std::vector<float>> rows;
  for (int i = 0; i < kConstants; ++i) rows.emplace_back(terms, constant(i)).resize(k);
  const Operand operand = Operand::Of(DType::kF16, rows);
  const Product c = GemmBackend::Cuda(false)->Multiply(operand, operand, {.f32 = true});
  double worst = 0;
  for (int i = 0; i < kConstants * kConstants; ++i) {
    const double sum = terms * constant(i / kConstants) * constant(i % kConstants);
    const double error = std::abs(c.values[i] - sum);
    if (!(error <= worst)) worst = error;
  }
  ::testing::Test::RecordProperty("worst_at_" + std::to_string(k), std::to_string(worst));
  return worst;
}

TEST_F(CudaGemmTest, TheLongestCarriedSumsOfConstantsDoNotDrift) {
  EXPECT_LE(WorstErrorOfConstants(kernels::kMaxCarriedK), 0.01);
  EXPECT_LE(WorstErrorOfConstants(kernels::kMaxOftenCarriedK), 0.01);
}

TEST_F(CudaGemmTest, RowsThatAreLaunchedApartKeepTheirBits) {
  kernels::DeviceLimits limits = kernels::CurrentDeviceLimits().value();
  if (!limits.has_groups) GTEST_SKIP() << "only Hopper's code launches rows apart";
  limits.multiprocessors = 4;
  const TestLane lane;
  const kernels::MmaGemm gemm = kernels::MmaGemm::Create(limits).value();
  for (const int64_t k : {int64_t{264}, kernels::kMaxF32SumK + 8}) {
    const Operand a = Operand::Random(DType::kF16, 515, k, 1);
    const Operand b = Operand::Random(DType::kF16, 101, k, 2);
    ASSERT_EQ(kernels::RowsToLaunchApart(a.rows, b.rows, limits, kernels::VariantFor(k)), 3);
    const DeviceMemory left = Upload(lane, a);
    const DeviceMemory right = Upload(lane, b);
    const GemmArgs args{.a = left.get(), .b = right.get(), .m = a.rows, .n = b.rows, .k = k};
    EXPECT_EQ(Multiply(gemm, lane, args).Bits(),
              GemmBackend::Cuda(false)->Multiply(a, b, {.f32 = true}).Bits());
  }
}

TEST_F(CudaGemmTest, PlannedShapesKeepOurKernelsBits) {
  const auto planned = GemmBackend::Cuda(true);
  const auto own = GemmBackend::Cuda(false);
  for (const auto& [n, k, dtype, f32] : {std::tuple(4096, 4096, DType::kF16, false),
                                         {5120, 2048, DType::kBF16, false},
                                         {50257, 768, DType::kF16, true},
                                         {1001, 1000, DType::kBF16, true}}) {
    const Operand a = Operand::Random(dtype, n < 10000 ? 1000 : 200, k, 1);
    const Operand b = Operand::Random(dtype, n, k, 2);
    const ResultLayout layout{f32, n < 10000 ? 0 : 47, k == 1000 ? 0 : 127};
    const Product whole = own->Multiply(a, b, layout);
    for (const int64_t m : {1, 13, 35, 64, 61, 130, 972, 963}) {
      if (m > a.rows) continue;
      EXPECT_EQ(planned->Multiply(a.Rows(a.rows - m, m), b, layout).Bits(),
                whole.Block(a.rows - m, m, 0, n).Bits())
          << m << "x" << n << "x" << k;
    }
  }
}

TEST_F(CudaGemmTest, LanesGetTheSameBitsWhileShapesArePlanned) {
  const Operand a = Operand::Random(DType::kF16, 300, 1024, 1);
  const Operand b = Operand::Random(DType::kF16, 2048, 1024, 2);
  const Product whole = GemmBackend::Cuda(false)->Multiply(a, b, {.f32 = true});
  const auto gemm = CudaGemm::Create({}).value();
  std::vector<std::jthread> lanes(3);
  for (int i = 0; i < 3; ++i) {
    lanes[i] = std::jthread([&, i] {
      const TestLane lane;
      const DeviceMemory left = Upload(lane, a);
      const DeviceMemory right = Upload(lane, b);
      for (int launch = 0; launch < 60; ++launch) {
        const int64_t m = 1 + (launch + i) % 4 * 99;
        const GemmArgs args{.a = left.get(), .b = right.get(), .m = m, .n = b.rows, .k = b.k};
        EXPECT_EQ(Multiply(*gemm, lane, args).Bits(), whole.Block(0, m, 0, b.rows).Bits());
      }
    });
  }
}

TEST_F(CudaGemmTest, ReadsAllOfAFourGibibyteOperand) {
  constexpr int64_t kN = 1 << 20;
  constexpr int64_t kPeriod = 1021;
  const TestLane lane;
  const auto gemm = CudaGemm::Create({}).value();
  for (const int64_t k : {2048, 2047}) {
    const Operand a = Operand::Random(DType::kF16, 1, k, 1);
    const Operand period = Operand::Random(DType::kF16, kPeriod, k, 2);
    const DeviceMemory left = Upload(lane, a);
    const DeviceMemory right = kernels::AllocateDevice(kN * k * 2).value();
    lane.Copy(right.get(), period.bits.data(), kPeriod * k * 2);
    for (int64_t rows = kPeriod; rows < kN; rows *= 2) {
      lane.Copy(right.get() + rows * k * 2, right.get(), std::min(rows, kN - rows) * k * 2);
    }
    const Product c =
        Multiply(*gemm, lane, {.a = left.get(), .b = right.get(), .m = 1, .n = kN, .k = k});
    ExpectProduct(c.Block(0, 1, 0, kPeriod), a, period);
    EXPECT_TRUE(std::equal(c.values.begin() + kPeriod, c.values.end(), c.values.begin()));
  }
}

TEST_F(CudaGemmTest, TrialOperandsLeaveOnlyRoundingError) {
  const TestLane lane;
  const auto gemm = CudaGemm::Create({.use_cublas = false}).value();
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const int64_t k : {64, 4096}) {
      const DeviceMemory rows = kernels::AllocateDevice(64 * k * 2).value();
      ASSERT_EQ(kernels::LaunchFillTrialRows(rows.get(), dtype, 64 * k, k, lane.stream()), 0);
      const Product c =
          Multiply(*gemm, lane,
                   {.operand = dtype, .a = rows.get(), .b = rows.get(), .m = 1, .n = 64, .k = k});
      int inexact = 0;
      for (int odd = 1; odd < 64; odd += 2) {
        EXPECT_LT(std::abs(c.values[odd]), 1e-5 * c.values[0]);
        inexact += c.values[odd] != 0 ? 1 : 0;
      }
      EXPECT_GE(inexact, 8) << k << " " << DTypeName(dtype);
    }
  }
}

TEST_F(CudaGemmTest, DigestsRepeatAndShowAMissingColumn) {
  const kernels::MmaGemm own =
      kernels::MmaGemm::Create(kernels::CurrentDeviceLimits().value()).value();
  const auto launch = [&](const kernels::GemmPlan& plan, GemmArgs args, void* workspace,
                          cudaStream_t stream) {
    if (plan.has_value()) --args.n;
    return own.Run(args, workspace, stream);
  };
  const auto trials = kernels::CreateDeviceTrials(launch).value();
  const GemmArgs head{.result = DType::kF32, .m = 1, .n = 128256, .k = 4096, .c_stride = 128256};
  EXPECT_GE(trials->Prepare(head).value(), 256);
  const uint64_t digest = trials->Digest({}, head).value();
  EXPECT_GT(trials->Time({}, head).value(), 0);
  EXPECT_EQ(trials->Digest({}, head).value(), digest);
  EXPECT_NE(trials->Digest(kernels::CublasPlan{}, head).value(), digest);
}

// Were there none, every product would be right and large ones twice as slow.
TEST_F(CudaGemmTest, SomeCublasAlgorithmMatchesOurKernelWithAndWithoutPadding) {
  const kernels::MmaGemm own =
      kernels::MmaGemm::Create(kernels::CurrentDeviceLimits().value()).value();
  const kernels::CublasGemm cublas = kernels::CublasGemm::Create().value();
  const auto launch = [&](const kernels::GemmPlan& plan, const GemmArgs& args, void* workspace,
                          cudaStream_t stream) {
    return plan.has_value() ? cublas.Run(args, *plan, workspace, stream)
                            : own.Run(args, workspace, stream);
  };
  const auto trials = kernels::CreateDeviceTrials(launch).value();
  for (const auto& [operand, result] : {std::pair(DType::kF16, DType::kF16),
                                        {DType::kF16, DType::kF32},
                                        {DType::kBF16, DType::kBF16},
                                        {DType::kBF16, DType::kF32}}) {
    const GemmArgs shape{.operand = operand,
                         .result = result,
                         .m = 501,
                         .n = 4096,
                         .k = 1024,
                         .c_stride = 4096,
                         .row_capacity = 512};
    ASSERT_GE(trials->Prepare(shape).value(), 512);
    const uint64_t ours = trials->Digest({}, shape).value();
    EXPECT_TRUE(std::ranges::any_of(
        cublas.Suggest(shape),
        [&](const auto& algorithm) {
          return trials->Digest(kernels::CublasPlan{algorithm}, shape).value_or(0) == ours &&
                 trials->Digest(kernels::CublasPlan{algorithm, 512}, shape).value_or(0) == ours;
        }))
        << DTypeName(operand) << " to " << DTypeName(result);
  }
}

// Hopper has algorithm 66 too, without the fault.
TEST_F(CudaGemmTest, OtherAlgorithmsTakeThePlaceOfTheFaultyOne) {
  const kernels::CublasGemm cublas = kernels::CublasGemm::Create().value();
  const GemmArgs shape{.m = 1024, .n = 4096, .k = 4096, .c_stride = 4096};
  const auto algorithms = cublas.Suggest(shape, /*without_66=*/true);
  EXPECT_FALSE(algorithms.empty());
  EXPECT_TRUE(std::ranges::none_of(algorithms, kernels::IsAlgorithm66));
}

}  // namespace
}  // namespace warpline::testing
