find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# Apart from the rest, so that it can be fuzzed without building the client.
warpline_library(token_text SOURCES token_text.cc PUBLIC warpline_tensor)
# clang-tidy borrows this file's flags for its neighbours, which are compiled as one unit.
target_include_directories(warpline_token_text PRIVATE ../include)

warpline_library(commands
  SOURCES bench.cc console.cc gemm.cc given_tokens.cc lines.cc load.cc matrix_file.cc output_file.cc
          reference.cc remote.cc row_options.cc rows.cc store.cc synthetic.cc verify.cc watchdog.cc
  PUBLIC warpline_checkpoint warpline_client warpline_token_text
  PRIVATE absl::str_format nlohmann_json::nlohmann_json Threads::Threads)
# One unit takes half the time to compile.
set_target_properties(warpline_commands PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

warpline_program(warpline SOURCES flags.cc main.cc LINK warpline_commands warpline_grpc_bridge CLI11::CLI11)
# This only parses flags, and optimising CLI11 is slow.
target_compile_options(warpline PRIVATE -O0)
set_target_properties(warpline PROPERTIES UNITY_BUILD ON)
