find_package(nlohmann_json REQUIRED)

warpline_library(tensor_file SOURCES convert.cc input_file.cc npy.cc safetensors.cc tensor_file.cc
  PUBLIC warpline_tensor PRIVATE absl::int128 absl::str_format nlohmann_json::nlohmann_json)
