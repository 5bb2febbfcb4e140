warpline_library(sampling_options SOURCES options.cc PUBLIC warpline_tensor)

warpline_library(sampling_cpu SOURCES cpu.cc cpu_passes.cc
                 PUBLIC warpline_tensor warpline_thread_pool PRIVATE warpline_head_cpu hwy::hwy)
# SVE's vectors have no operators. Those processors run NEON.
target_compile_definitions(warpline_sampling_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_SSSE3)")

warpline_library(sampling_plan SOURCES cuda_plan.cc PUBLIC warpline_tensor)

if(WARPLINE_CUDA)
  # The kernels use nothing newer than compute_90. Sharing its PTX halves the time that each later
  # architecture takes to compile. Code for sm_100 runs on the same GPUs as code for sm_100f.
  string(REGEX REPLACE "arch=compute_1[0-9]+f?,code=sm_([0-9]+)f?" "arch=compute_90,code=sm_\\1"
         CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS}")
  warpline_library(sampling_cuda SOURCES cuda.cc cuda_launch.cc cuda_kernels.cu
                   PUBLIC warpline_cuda warpline_sampling_plan)
  # The tokens are defined to the bit, so the compiler may not fuse a multiply with an add.
  target_compile_options(warpline_sampling_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>)
endif()
