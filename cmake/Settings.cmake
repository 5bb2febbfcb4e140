# Compiler settings, and the functions through which every target gets them.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
endif()

# The sampler's tokens are defined to the bit, so the compiler may not fuse a multiply with an add.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
add_compile_definitions(WARPLINE_VERSION="${PROJECT_VERSION}")
if(WARPLINE_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${WARPLINE_SANITIZE};-O1;-g1>")
  # Told of AddressSanitizer, a current Abseil lays its types out unlike its packaged libraries.
  add_compile_options(-U__SANITIZE_ADDRESS__)
  add_link_options(-fsanitize=${WARPLINE_SANITIZE})
endif()

# warpline_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]) makes the static library
# warpline_NAME. Includes are written from the top of the project.
function(warpline_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(warpline_${name} STATIC ${ARG_SOURCES})
  target_include_directories(warpline_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(warpline_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# warpline_program(NAME SOURCES ... [LINK ...]) makes a program that moves payloads. It gets
# mimalloc, which reuses large blocks where glibc would map and fault them in again.
function(warpline_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  if(NOT WARPLINE_SANITIZE)
    find_package(mimalloc REQUIRED)
    target_sources(${name} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/allocator.cc)
    target_link_libraries(${name} PRIVATE
      "-Wl,--push-state,--no-as-needed,$<TARGET_FILE:mimalloc>,--pop-state")
  endif()
  target_link_libraries(${name} PRIVATE ${ARG_LINK})
endfunction()
