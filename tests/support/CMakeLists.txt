warpline_program(faulty-server SOURCES faulty_server.cc
  LINK warpline_server $<TARGET_NAME_IF_EXISTS:warpline_cuda_backend>)
