add_library(fuzz_quick OBJECT quick.cc)
target_compile_options(fuzz_quick PRIVATE -O0)
target_link_libraries(fuzz_quick PUBLIC warpline_tensor GTest::gtest_main)

# Built everywhere so that it is linted and cannot rot; linked only by run.sh's build.
warpline_library(fuzz_driver SOURCES libfuzzer.cc)
warpline_library(fuzz_tensor_file SOURCES tensor_file_check.cc PUBLIC warpline_tensor_file)

# Makes fuzz_NAME from NAME.cc: a libFuzzer program in run.sh's build, and else a quick test.
function(warpline_fuzz name)
  add_executable(fuzz_${name} ${name}.cc)
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
  if(WARPLINE_SANITIZE MATCHES "fuzzer")
    target_sources(fuzz_${name} PRIVATE $<TARGET_OBJECTS:warpline_fuzz_driver>)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(fuzz_${name} PRIVATE fuzz_quick)
    target_compile_options(fuzz_${name} PRIVATE -O0)
    add_test(NAME fuzz_${name} COMMAND fuzz_${name})
  endif()
endfunction()

warpline_fuzz(checkpoint warpline_checkpoint)
warpline_fuzz(codec warpline_codec warpline_proto)
warpline_fuzz(npy warpline_fuzz_tensor_file)
warpline_fuzz(safetensors warpline_fuzz_tensor_file)
warpline_fuzz(token_text warpline_token_text)
