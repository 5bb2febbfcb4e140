warpline_library(head_cpu SOURCES cpu.cc PUBLIC warpline_tensor warpline_thread_pool PRIVATE hwy::hwy)

if(WARPLINE_CUDA)
  warpline_library(head_cuda SOURCES cuda.cu PUBLIC warpline_cuda)
endif()
