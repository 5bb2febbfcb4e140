find_package(hwy REQUIRED)

warpline_test(gemm_test SOURCES cpu_test.cc gemm_test.cc harness.cc LINK warpline_gemm_cpu hwy::hwy)
# The float64 reference is here.
set_source_files_properties(harness.cc PROPERTIES COMPILE_OPTIONS -O2)
if(WARPLINE_CUDA)
  target_sources(gemm_test PRIVATE cuda_test.cc plan_test.cc)
  target_link_libraries(gemm_test PRIVATE warpline_gemm_cuda)
endif()
