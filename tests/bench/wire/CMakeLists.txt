warpline_program(wire_bare SOURCES bare.cc LINK warpline_grpc_bridge)
