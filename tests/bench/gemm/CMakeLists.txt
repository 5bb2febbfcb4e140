add_library(gemm_cpu_module MODULE cpu_module.cc)
target_link_libraries(gemm_cpu_module PRIVATE warpline_gemm_cpu)
set_target_properties(gemm_cpu_module PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

if(WARPLINE_CUDA)
  add_executable(gemm_bench cublas_baselines.cc gemm_bench.cc)
  target_link_libraries(gemm_bench PRIVATE warpline_timing absl::str_format CUDA::cublas CUDA::cublasLt)
endif()
