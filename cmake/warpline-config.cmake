# find_package(warpline) gives the target warpline::client.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(absl)
find_dependency(OpenSSL)
find_package(Protobuf CONFIG QUIET)  # As in Dependencies.cmake.
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf MODULE)
endif()
find_dependency(gRPC)
include(${CMAKE_CURRENT_LIST_DIR}/warpline-targets.cmake)
