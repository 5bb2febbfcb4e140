warpline_library(screen_cpu SOURCES cpu.cc cpu_products.cc
                 PUBLIC warpline_gemm_cpu PRIVATE warpline_sampling_cpu hwy::hwy)
# SVE's vectors have no size, so a tile of them cannot be an array. Those processors run NEON.
target_compile_definitions(warpline_screen_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_SSSE3)")

if(WARPLINE_CUDA)
  warpline_library(screen_cuda SOURCES cuda.cc cuda/exact.cu cuda/rough.cu cuda/rounding.cu
                   PUBLIC warpline_gemm_cuda PRIVATE warpline_sampling_cuda)
  # This file repeats the sampler's edits and draw to the bit, so it may not fuse multiply and add.
  set_source_files_properties(cuda/exact.cu PROPERTIES COMPILE_OPTIONS -fmad=false)
  # Hopper's warp-group products need code that runs on Hopper alone. The driver prefers it there.
  if("90" IN_LIST WARPLINE_CUDA_ARCHITECTURES)
    set_source_files_properties(cuda/rough.cu PROPERTIES
                                COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  endif()
endif()
