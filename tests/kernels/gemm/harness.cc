#include "tests/kernels/gemm/harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "kernels/gemm/cpu.h"
#include "tensor/half.h"

#ifdef WARPLINE_CUDA
#include "kernels/gemm/cuda.h"
#include "tests/kernels/gemm/device.h"
#endif

namespace warpline::testing {
namespace {

constexpr uint16_t kPoison = 0xffff;  // A NaN in every type.
constexpr int64_t kGuardWords = 512;

class CpuBackend : public GemmBackend {
 public:
  explicit CpuBackend(int threads) : pool_(threads) {}

 private:
  void Run(const kernels::GemmArgs& args, int64_t /*c_bytes*/) override {
    kernels::GemmOnCpu(args, pool_);
  }

  kernels::ThreadPool pool_;
};

#ifdef WARPLINE_CUDA
class CudaBackend : public GemmBackend {
 public:
  explicit CudaBackend(bool use_cublas) : gemm_(kernels::CudaGemm::Create({use_cublas}).value()) {}

 private:
  void Run(const kernels::GemmArgs& host, int64_t c_bytes) override {
    const kernels::DeviceMemory a = lane_.Upload(host.a, host.row_capacity * host.k * 2);
    const kernels::DeviceMemory b = lane_.Upload(host.b, host.n * host.k * 2);
    const kernels::DeviceMemory c = lane_.Upload(host.c, c_bytes);
    kernels::GemmArgs args = host;
    args.a = a.get();
    args.b = b.get();
    args.c = c.get();
    ASSERT_EQ(gemm_->Plan(args).status(), absl::OkStatus());
    ASSERT_EQ(gemm_->Run(args, lane_.workspace(), lane_.stream()), absl::OkStatus());
    lane_.Copy(host.c, c.get(), c_bytes);
  }

  std::unique_ptr<kernels::CudaGemm> gemm_;
  TestLane lane_;
};
#endif

std::vector<float> Widen(const Operand& operand) {
  std::vector<float> values(operand.bits.size());
  std::ranges::transform(operand.bits, values.begin(),
                         [&](uint16_t bits) { return HalfToFloat(operand.dtype, bits); });
  return values;
}

double UnitRoundoff(DType dtype) {
  if (dtype == DType::kF32) return 0x1p-24;
  return dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
}

}  // namespace

Operand Operand::Random(DType dtype, int64_t rows, int64_t k, uint32_t seed) {
  // Drawing from a table is ten times quicker than drawing each value.
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  std::vector<uint16_t> table(4096);
  for (size_t i = 0; i < table.size(); ++i) {
    table[i] = i % 2 == 0 ? FloatToHalf(dtype, normal(random)) : table[i - 1] ^ 0x8000;
  }
  Operand operand{dtype, rows, k, std::vector<uint16_t>(rows * k)};
  for (uint16_t& bits : operand.bits) bits = table[random() % 4096];
  return operand;
}

Operand Operand::Of(DType dtype, const std::vector<std::vector<float>>& rows) {
  Operand operand{dtype, std::ssize(rows), std::ssize(rows.front())};
  for (const std::vector<float>& row : rows) {
    for (const float value : row) operand.bits.push_back(FloatToHalf(dtype, value));
  }
  return operand;
}

Operand Operand::Rows(int64_t first, int64_t count) const {
  return {dtype, count, k, {bits.begin() + first * k, bits.begin() + (first + count) * k}};
}

std::vector<uint32_t> Product::Bits() const {
  std::vector<uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), std::bit_cast<uint32_t, float>);
  return bits;
}

Product Product::Block(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
  Product block{dtype, columns};
  for (int64_t i = row; i < row + rows; ++i) {
    const auto first = values.begin() + i * n + column;
    block.values.insert(block.values.end(), first, first + columns);
  }
  return block;
}

std::unique_ptr<GemmBackend> GemmBackend::Cpu(int threads) {
  return std::make_unique<CpuBackend>(threads);
}

std::unique_ptr<GemmBackend> GemmBackend::Cuda([[maybe_unused]] bool use_cublas) {
#ifdef WARPLINE_CUDA
  return std::make_unique<CudaBackend>(use_cublas);
#else
  return nullptr;
#endif
}

Product GemmBackend::Multiply(const Operand& a, const Operand& b, const ResultLayout& layout) {
  const int64_t capacity = a.rows + layout.spare_rows;
  const int64_t stride = b.rows + layout.spare_columns;
  const int64_t words = layout.f32 ? 2 : 1;
  std::vector<uint16_t> padded_a = a.bits;
  padded_a.resize(capacity * a.k, kPoison);
  std::vector<uint16_t> c(capacity * stride * words + kGuardWords, kPoison);
  Product product{layout.f32 ? DType::kF32 : a.dtype, b.rows};
  Run({a.dtype, product.dtype, padded_a.data(), b.bits.data(), c.data(), a.rows, b.rows, a.k,
       stride, capacity},
      std::ssize(c) * 2);

  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < b.rows; ++j) {
      uint16_t* element = &c[(i * stride + j) * words];
      float& value = product.values.emplace_back(HalfToFloat(a.dtype, *element));
      if (layout.f32) std::memcpy(&value, element, sizeof(value));
      std::fill_n(element, words, kPoison);
    }
  }
  std::fill(c.begin() + a.rows * stride * words, c.end() - kGuardWords, kPoison);
  EXPECT_EQ(std::ranges::count(c, kPoison), std::ssize(c)) << "wrote outside the result";
  return product;
}

void ExpectProduct(const Product& product, const Operand& a, const Operand& b) {
  ASSERT_EQ(std::ssize(product.values), a.rows * b.rows);
  const std::vector<float> left = Widen(a);
  const std::vector<float> right = Widen(b);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < b.rows; ++j) {
      double sum = 0;
      double magnitude = 0;
      for (int64_t k = 0; k < a.k; ++k) {
        const double term = double{left[i * a.k + k]} * right[j * a.k + k];
        sum += term;
        magnitude += std::abs(term);
      }
      // Summing in f32, then one rounding to the result's type, whose smallest step is f16's.
      const double arithmetic =
          0x1p-20 * magnitude + UnitRoundoff(product.dtype) * std::abs(sum) + 0x1p-25;
      const double promised = 0.01 * std::max(1.0, std::abs(sum));
      ASSERT_NEAR(product.values[i * b.rows + j], sum, std::min(arithmetic, promised))
          << "at [" << i << ", " << j << "] of " << a.rows << "x" << b.rows << "x" << a.k << ", "
          << DTypeName(a.dtype) << " to " << DTypeName(product.dtype);
    }
  }
}

}  // namespace warpline::testing
