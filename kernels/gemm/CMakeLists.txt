warpline_library(gemm_cpu SOURCES cpu.cc round.cc
  PUBLIC warpline_tensor warpline_thread_pool PRIVATE hwy::hwy)
# SVE's vectors have no size, so a tile of them cannot be an array. Those processors run NEON.
target_compile_definitions(warpline_gemm_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_SSSE3)")
