warpline_library(sampling_options SOURCES options.cc PUBLIC warpline_tensor)

warpline_library(sampling_cpu SOURCES cpu.cc cpu_passes.cc
                 PUBLIC warpline_tensor warpline_thread_pool PRIVATE warpline_head_cpu hwy::hwy)
# SVE's vectors have no operators. Those processors run NEON.
target_compile_definitions(warpline_sampling_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_SSSE3)")

if(WARPLINE_CUDA)
  warpline_library(sampling_cuda SOURCES cuda.cc cuda_kernels.cu PUBLIC warpline_cuda)
  # The tokens are defined to the bit, so the compiler may not fuse a multiply with an add.
  target_compile_options(warpline_sampling_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>)
endif()
