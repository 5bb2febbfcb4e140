find_package(nlohmann_json REQUIRED)
# It is only headers, so a program that links the installed client does not need it.
set(json $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

warpline_library(tensor_file SOURCES convert.cc input_file.cc npy.cc safetensors.cc tensor_file.cc
  PUBLIC warpline_tensor PRIVATE absl::int128 absl::str_format ${json})

# The table of model families is shared with the Python package, which must hold the file itself.
set(families ${PROJECT_SOURCE_DIR}/client/python/warpline/_model_families.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${families})
file(READ ${families} families_text)
file(CONFIGURE OUTPUT model_families.inc CONTENT "R\"json(@families_text@)json\"\n" @ONLY)

warpline_library(checkpoint SOURCES checkpoint.cc checkpoint_json.cc shards.cc
  PUBLIC warpline_tensor_file PRIVATE ${json})
target_include_directories(warpline_checkpoint PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
