#ifndef WARPLINE_TESTS_CLIENT_FIXTURES_H_
#define WARPLINE_TESTS_CLIENT_FIXTURES_H_

#include <gmock/gmock.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "tensor/half.h"
#include "tests/client/server_process.h"
#include "warpline/client.h"

namespace warpline {

template <typename T, DType kType>
struct Matrix {
  Matrix(int64_t rows, int64_t columns) : rows(rows), columns(columns), values(rows * columns) {}

  // Values between 0 and 1.
  static Matrix Random(int64_t rows, int64_t columns, uint32_t seed) {
    Matrix matrix(rows, columns);
    for (T& value : matrix.values) {
      seed = seed * 1664525 + 1013904223;
      const float real = static_cast<float>(seed >> 8) * 0x1p-24F;
      value = kType == DType::kF32 ? real : FloatToHalf(kType, real);
    }
    return matrix;
  }

  MatrixView view() const { return {kType, rows, columns, values.data()}; }
  MatrixView row(int64_t index) const { return {kType, 1, columns, &values[index * columns]}; }
  MutableMatrixView out() { return {kType, rows, columns, values.data()}; }

  // Adds the rows that it reads to `rows_read`.
  MatrixReader reader(std::atomic<int64_t>& rows_read) const {
    return {kType, rows, columns, [this, &rows_read](int64_t first, int64_t count, void* out) {
              std::memcpy(out, &values[first * columns], count * columns * sizeof(T));
              rows_read += count;
              return absl::OkStatus();
            }};
  }

  int64_t rows;
  int64_t columns;
  std::vector<T> values;
};

using Floats = Matrix<float, DType::kF32>;
using Halves = Matrix<uint16_t, DType::kF16>;

inline Client Connect(const std::string& target, ClientOptions options = {}) {
  options.target = target;
  return Client::Create(std::move(options)).value();
}

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

MATCHER(Succeeds, "") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).ok();
}

MATCHER_P2(Fails, code, text, "") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).code() == code &&
         std::string(StatusOf(arg).message()).find(text) != std::string::npos;
}

inline bool Eventually(const std::function<bool()>& condition) {
  const absl::Time give_up = absl::Now() + absl::Seconds(30);
  while (!condition()) {
    if (absl::Now() > give_up) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

// A small call whose answer is token 2.
inline SampleArgs OneHot() {
  static constexpr float kProbs[] = {0, 0, 1, 0};
  return {.probs = {{DType::kF32, 1, 4, kProbs}}};
}

inline absl::StatusOr<std::vector<float>> Multiply(const Client& client, GemmArgs args, int64_t n) {
  Floats c(args.a.rows, n);
  args.c = c.out();
  const auto result = client.Gemm(args);
  if (!result.ok()) return result.status();
  return c.values;
}

}  // namespace warpline

#endif  // WARPLINE_TESTS_CLIENT_FIXTURES_H_
