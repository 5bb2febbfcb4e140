#ifndef WARPLINE_TESTS_SUPPORT_GPU_H_
#define WARPLINE_TESTS_SUPPORT_GPU_H_

#include <gtest/gtest.h>

#include <cstdlib>

#ifdef WARPLINE_CUDA
#include <cuda_runtime_api.h>
#endif

namespace warpline::testing {

inline bool GpuAnswers() {
  int devices = 0;
#ifdef WARPLINE_CUDA
  cudaGetDeviceCount(&devices);
#endif
  return devices > 0;
}

}  // namespace warpline::testing

// Skips the test when there is no GPU, or fails it if WARPLINE_REQUIRE_GPU is set.
#define WARPLINE_NEEDS_GPU()                                                          \
  do {                                                                                \
    if (!::warpline::testing::GpuAnswers()) {                                         \
      if (std::getenv("WARPLINE_REQUIRE_GPU") != nullptr) FAIL() << "no GPU answers"; \
      GTEST_SKIP() << "needs a GPU";                                                  \
    }                                                                                 \
  } while (false)

#endif  // WARPLINE_TESTS_SUPPORT_GPU_H_
