# The kernels behind a C interface, for sampler_lib.py.
add_library(warpline_sampling_bench MODULE cpu_calls.cc)
set_target_properties(warpline_sampling_bench PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_link_libraries(warpline_sampling_bench PRIVATE warpline_sampling_cpu)
if(WARPLINE_CUDA)
  target_sources(warpline_sampling_bench PRIVATE cuda_calls.cc ${PROJECT_SOURCE_DIR}/kernels/timing/read_once.cu)
  target_link_libraries(warpline_sampling_bench PRIVATE warpline_gemm_cuda warpline_head_cuda
                                                        warpline_sampling_cuda)
endif()
