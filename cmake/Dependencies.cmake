# What both the client and the server need. The rest is found by the folder that uses it.

find_package(Threads REQUIRED)
find_package(absl REQUIRED)
# Only Protobuf's own package knows what a current one links to, and Debian's has no such package.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC REQUIRED)

# conda-forge's gRPC needs the newer libstdc++ that lies beside it, and not the compiler's own.
get_target_property(grpc_library gRPC::grpc++ LOCATION)
cmake_path(GET grpc_library PARENT_PATH WARPLINE_GRPC_LIBRARY_DIR)
link_directories(${WARPLINE_GRPC_LIBRARY_DIR})
