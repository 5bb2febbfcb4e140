find_package(GTest REQUIRED)
include(GoogleTest)

# warpline_test(NAME SOURCES ... [LINK ...] [OPTIMIZE]) makes a GoogleTest program. Test bodies
# compile several times faster unoptimised; OPTIMIZE is for those that do arithmetic themselves.
function(warpline_test name)
  cmake_parse_arguments(ARG "OPTIMIZE" "" "SOURCES;LINK" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LINK} GTest::gmock GTest::gtest_main)
  if(NOT ARG_OPTIMIZE)
    target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 300)
endfunction()

add_subdirectory(support)
add_subdirectory(tensor)
add_subdirectory(kernels/gemm)
add_subdirectory(kernels/sampling)
add_subdirectory(engine)
add_subdirectory(rpc)
add_subdirectory(client)
add_subdirectory(fuzz)
add_subdirectory(bench)
