warpline_library(gemm_cpu SOURCES cpu.cc round.cc
  PUBLIC warpline_tensor warpline_thread_pool PRIVATE hwy::hwy)
# SVE's vectors have no size, so a tile of them cannot be an array. Those processors run NEON.
target_compile_definitions(warpline_gemm_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_SSSE3)")

if(WARPLINE_CUDA)
  warpline_library(gemm_cuda
    SOURCES cuda.cc mma/gemm.cc mma/kernel.cu mma/tiling.cc plan/cache.cc plan/cublas.cc
            plan/looped_memory.cc plan/planner.cc plan/trial_kernels.cu plan/trials.cc
    PUBLIC warpline_cuda absl::function_ref PRIVATE CUDA::cublasLt Threads::Threads)
  # Hopper multiplies large tiles in groups of warps. The driver prefers this code there.
  if("90" IN_LIST WARPLINE_CUDA_ARCHITECTURES)
    set_source_files_properties(mma/kernel.cu PROPERTIES
                                COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  endif()
endif()
