find_package(hwy REQUIRED)

warpline_library(thread_pool SOURCES thread_pool.cc PUBLIC absl::function_ref Threads::Threads)
if(WARPLINE_CUDA)
  warpline_library(cuda SOURCES cuda/owners.cc cuda/status.cc PUBLIC warpline_tensor CUDA::cudart)
  target_compile_definitions(warpline_cuda PUBLIC WARPLINE_CUDA)
endif()

add_subdirectory(gemm)
add_subdirectory(head)
add_subdirectory(sampling)
add_subdirectory(screen)
