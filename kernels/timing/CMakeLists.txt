if(WARPLINE_CUDA)
  warpline_library(timing SOURCES read_once.cu timer.cc PUBLIC warpline_gemm_cuda)
endif()
