warpline_program(wire_bare SOURCES bare.cc LINK gRPC::grpc++ absl::synchronization)
