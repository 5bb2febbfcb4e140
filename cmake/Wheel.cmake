# What pip builds for kernels/python: the kernels alone, with no need of gRPC or protobuf.

find_package(Threads REQUIRED)
find_package(absl REQUIRED)
set(WARPLINE_PYTHON ${Python_EXECUTABLE})

add_subdirectory(tensor)
include(cmake/Cuda.cmake)
add_subdirectory(kernels)
