warpline_program(faulty-server SOURCES faulty_server.cc
  LINK warpline_server $<TARGET_NAME_IF_EXISTS:warpline_cuda_backend>)
if(WARPLINE_SANITIZE STREQUAL "thread")
  target_link_libraries(faulty-server PRIVATE grpc_tsan)
  target_link_libraries(warpline-server PRIVATE grpc_tsan)
endif()
# Always compiled, so that the linters see it.
add_library(grpc_tsan OBJECT grpc_tsan.cc)
