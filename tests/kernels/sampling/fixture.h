#ifndef WARPLINE_TESTS_KERNELS_SAMPLING_FIXTURE_H_
#define WARPLINE_TESTS_KERNELS_SAMPLING_FIXTURE_H_

#include <gtest/gtest.h>

#include "tests/kernels/sampling/batch.h"
#include "tests/support/gpu.h"

namespace warpline::kernels {

inline void ExpectSameBits(const Batch& batch, const Outputs& actual, const Outputs& expected) {
  for (size_t row = 0; row < expected.results.size(); ++row) {
    ASSERT_EQ(actual.bits_of(row), expected.bits_of(row))
        << "row " << row << ": " << Describe(batch, row);
  }
}

// Runs each test on both back ends.
class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (GetParam() == Backend::kCuda) WARPLINE_NEEDS_GPU();
  }

  static Outputs Sample(const Batch& batch) { return kernels::Sample(GetParam(), batch); }
};

#define WARPLINE_ON_BOTH_BACKENDS(Suite)                                              \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values(Backend::kCpu, Backend::kCuda), \
                           [](const auto& test) { return test.index == 0 ? "Cpu" : "Cuda"; })

}  // namespace warpline::kernels

#endif  // WARPLINE_TESTS_KERNELS_SAMPLING_FIXTURE_H_
