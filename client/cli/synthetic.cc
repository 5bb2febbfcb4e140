#include "client/cli/synthetic.h"

#include <cmath>
#include <random>

#include "absl/types/span.h"
#include "tensor/half.h"

namespace warpline::cli {
namespace {

// Uniform values. Each row has its own generator, so rows can be made in any order.
MatrixReader RandomHalves(const MatrixView& shape, float variance, uint64_t seed) {
  const float scale = std::sqrt(3 * variance) * 0x1p-15F;
  const auto read = [=](int64_t first, int64_t count, void* out) {
    auto* next = static_cast<uint16_t*>(out);
    for (int64_t row = first; row < first + count; ++row) {
      std::mt19937_64 random(seed + row);
      uint64_t bits = 0;
      for (int64_t column = 0; column < shape.columns; ++column, bits >>= 16) {
        if (column % 4 == 0) bits = random();
        *next++ = FloatToHalf(shape.dtype, static_cast<int16_t>(bits) * scale);
      }
    }
    return absl::OkStatus();
  };
  return {shape.dtype, shape.rows, shape.columns, read};
}

}  // namespace

Matrix RandomProbabilities(int64_t rows, int64_t vocabulary) {
  Matrix matrix(DType::kF32, rows, vocabulary);
  for (int64_t row = 0; row < rows; ++row) {
    std::mt19937_64 random(row);
    std::normal_distribution<float> logit(0, 3);
    const absl::Span<float> values(
        static_cast<float*>(matrix.mutable_view().data) + row * vocabulary, vocabulary);
    double sum = 0;
    for (float& value : values) sum += value = std::exp(logit(random));
    for (float& value : values) value /= sum;
  }
  return matrix;
}

Matrix RandomActivations(DType dtype, int64_t rows, int64_t k) {
  return *Matrix::Read(RandomHalves({dtype, rows, k}, 1, 0), 0, rows);
}

MatrixReader RandomWeights(int64_t n, int64_t k) {
  return RandomHalves({DType::kF16, n, k}, 1.0F / k, uint64_t{1} << 32);
}

}  // namespace warpline::cli
