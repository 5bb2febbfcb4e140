if(WARPLINE_CUDA)
  add_executable(gemm_bench gemm_bench.cc read_once.cu)
  target_link_libraries(gemm_bench PRIVATE warpline_gemm_cuda CUDA::cublas)
endif()
