// Runs the same launch through the screen and through the dense path, on either back end.
#ifndef WARPLINE_TESTS_KERNELS_SCREEN_RIG_H_
#define WARPLINE_TESTS_KERNELS_SCREEN_RIG_H_

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/screen/args.h"
#include "tests/support/gpu.h"

namespace warpline::kernels::screen {

inline constexpr int kEachBits[] = {6, 7, 8};

// Its values are rounded to the head's type on their way to the device.
struct Matrix {
  Matrix(int rows, int width) : rows(rows), width(width), values(int64_t{rows} * width) {}

  std::span<float> operator[](int64_t row) { return std::span(values).subspan(row * width, width); }

  int rows;
  int width;
  std::vector<float> values;
};

// Hidden rows and their options.
struct Launch {
  // Every row starts with the same options, and its own random number.
  Launch(Matrix hidden, const RowParams& options);

  void Edit(int row, const std::vector<TokenEdit>& row_edits);
  void Allow(int row, int vocabulary, const std::vector<int>& tokens);

  Matrix hidden;
  std::vector<RowParams> params;
  std::vector<TokenEdit> edits;
  std::vector<uint32_t> masks;
  std::vector<float> bias;  // Empty for none.
  float scale = 1;
  float cap = 0;
  int bits = kCodeBits;  // As in ScreenArgs.
  int steps = 1;         // How many times it runs, each with the next `step`.
};

struct Comparison {
  bool fell_back() const;
  int most_candidates() const;

  int wrong_answers = 0;  // Draws or lists that differ in any bit from the dense path's.
  int broken_bounds = 0;  // Sums that neither have the dense sum's bits nor are above it.
  std::vector<ScreenReport> reports;
  std::vector<RowResult> results;  // Of the last step.
};

enum class Backend { kCpu, kCuda };

class Device;

// A head and its screen, on a device.
class Rig {
 public:
  // Builds the screen in parts of `part_tokens`: the first, and then the others backwards.
  Rig(Backend backend, DType dtype, const Matrix& weights, int part_tokens = 1000);
  ~Rig();

  // Also fails the test if the screen writes outside its rows of sums.
  Comparison Compare(const Launch& launch);

  // Compares, and fails the test unless the two paths agree.
  Comparison ExpectSame(const Launch& launch);

  std::vector<std::byte> ScreenContents();

  // Spoils the screen by changing what it says about each token.
  void ChangeNorms(const std::function<void(TokenNorms&)>& change);

 private:
  Backend backend_;
  std::unique_ptr<Device> device_;
  std::shared_ptr<std::byte> weights_;
  std::shared_ptr<std::byte> screen_;
  ScreenedHead head_;
};

// Runs each test on both back ends.
class OnEachBackend : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (GetParam() == Backend::kCuda) WARPLINE_NEEDS_GPU();
  }
};

#define WARPLINE_ON_EACH_BACKEND(Suite)                                               \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values(Backend::kCpu, Backend::kCuda), \
                           [](const auto& test) { return test.index == 0 ? "Cpu" : "Cuda"; })

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_TESTS_KERNELS_SCREEN_RIG_H_
