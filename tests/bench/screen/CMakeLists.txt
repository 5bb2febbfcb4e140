add_executable(screen_cpu_bench cpu_bench.cc)
target_link_libraries(screen_cpu_bench PRIVATE warpline_screen_cpu warpline_sampling_cpu)

if(WARPLINE_CUDA)
  # The kernels behind a C interface, for screen_gpu.py.
  add_library(warpline_screen_bench MODULE cuda_calls.cc ${PROJECT_SOURCE_DIR}/kernels/timing/read_once.cu)
  set_target_properties(warpline_screen_bench PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  target_link_libraries(warpline_screen_bench PRIVATE warpline_screen_cuda warpline_sampling_cuda)
endif()
