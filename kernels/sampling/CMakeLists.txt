warpline_library(sampling_cpu SOURCES cpu.cc cpu_passes.cc
                 PUBLIC warpline_tensor warpline_thread_pool PRIVATE hwy::hwy)
# SVE's vectors have no operators. Those processors run NEON.
target_compile_definitions(warpline_sampling_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_SSSE3)")
