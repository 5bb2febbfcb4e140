warpline_program(faulty-server SOURCES faulty_server.cc
  LINK warpline_server $<TARGET_NAME_IF_EXISTS:warpline_cuda_backend>)
if(WARPLINE_SANITIZE STREQUAL "thread")
  target_link_libraries(faulty-server PRIVATE grpc_tsan)
  target_link_libraries(warpline-server PRIVATE grpc_tsan)
endif()
# Always compiled, so that the linters see it.
add_library(grpc_tsan OBJECT grpc_tsan.cc)

if(WARPLINE_CUDA)
  add_library(smaller_gpu MODULE smaller_gpu.cc)
  target_link_libraries(smaller_gpu PRIVATE CUDA::cudart ${CMAKE_DL_LIBS})
  # It calls the runtime only through dlsym, but Python loads the runtime too late for that.
  target_link_options(smaller_gpu PRIVATE LINKER:--no-as-needed)
  set_target_properties(smaller_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
endif()
