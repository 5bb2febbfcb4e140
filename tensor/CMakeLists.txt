warpline_library(tensor SOURCES shape.cc PUBLIC absl::status absl::statusor absl::strings absl::span)
target_include_directories(warpline_tensor PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

if(NOT SKBUILD)
  add_subdirectory(file)
endif()
