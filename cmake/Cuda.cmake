# Turns WARPLINE_CUDA on, and sets the compiler up, when there is a CUDA 13 toolkit.

# Told that the project needs 3.25, CMake 3.25.1 fails on a toolkit that has no nvToolsExt library.
set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
find_package(CUDAToolkit 13 QUIET)
option(WARPLINE_CUDA "Build the CUDA back end" ${CUDAToolkit_FOUND})
set(WARPLINE_CUDA_ARCHITECTURES "80;90;100f;120" CACHE STRING "GPU architectures that get native code")

if(NOT WARPLINE_CUDA)
  message(NOTICE "Warpline: building the CPU back end alone (no CUDA 13 toolkit, or WARPLINE_CUDA=OFF)")
  return()
endif()

find_package(CUDAToolkit 13 REQUIRED)
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
# CMake 3.25 knows neither family targets such as 100f nor C++20 for nvcc, so both are spelt out.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr -lineinfo")
# An entry such as 80@90 builds the code of an older GPU (compute_80) for a newer one (sm_90), so
# that it can be tested there.
foreach(arch IN LISTS WARPLINE_CUDA_ARCHITECTURES)
  string(REGEX REPLACE "@.*" "" written_for ${arch})
  string(REGEX REPLACE ".*@" "" runs_on ${arch})
  string(APPEND CMAKE_CUDA_FLAGS " -gencode=arch=compute_${written_for},code=sm_${runs_on}")
endforeach()
# The driver compiles this PTX for any later GPU that has no native code.
if(90 IN_LIST WARPLINE_CUDA_ARCHITECTURES)
  string(APPEND CMAKE_CUDA_FLAGS " -gencode=arch=compute_90,code=compute_90")
endif()
# The sampler takes two minutes for each architecture, so with many the build would wait for it.
list(LENGTH WARPLINE_CUDA_ARCHITECTURES count)
if(count GREATER 2)
  string(APPEND CMAKE_CUDA_FLAGS " --threads=0")
endif()
