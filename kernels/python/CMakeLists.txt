# The native modules of the Python package warpline_kernels. WARPLINE_PYTHON names an interpreter
# that has apache-tvm-ffi. The modules use only that package's C interface, so they load under any
# version of Python.

foreach(part includedir dlpack-includedir libfiles)
  execute_process(COMMAND ${WARPLINE_PYTHON} -m tvm_ffi.config --${part}
    OUTPUT_VARIABLE ffi_${part} OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()

add_library(warpline_python OBJECT native/host_options.cc native/module.cc native/operations.cc)
target_include_directories(warpline_python SYSTEM PRIVATE ${ffi_includedir} ${ffi_dlpack-includedir})
target_link_libraries(warpline_python PUBLIC warpline_sampling_options ${ffi_libfiles})

# The build folder holds the whole package, for the tests.
set(package ${PROJECT_BINARY_DIR}/python/warpline_kernels)
set(families ${PROJECT_SOURCE_DIR}/client/python/warpline/_model_families.json)
file(GLOB sources CONFIGURE_DEPENDS warpline_kernels/*.py)
file(MAKE_DIRECTORY ${package})
foreach(source IN LISTS sources families)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
add_custom_target(python_package)

function(warpline_python_module name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK" ${ARGN})
  set(target warpline_python_${name})
  add_library(${target} MODULE ${ARG_SOURCES})
  target_link_libraries(${target} PRIVATE warpline_python ${ARG_LINK})
  # The old kind of search path, because the libraries that travel with the module inherit it.
  target_link_options(${target} PRIVATE -Wl,--disable-new-dtags,--as-needed,--no-undefined
    -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
  # PyTorch has usually loaded CUDA's libraries. If not, they are in pip's folder or the toolkit's.
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME native-${name}
    LIBRARY_OUTPUT_DIRECTORY ${package}
    INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../nvidia/cu13/lib;${CUDAToolkit_LIBRARY_DIR}")
  add_dependencies(python_package ${target})
  install(TARGETS ${target} RUNTIME_DEPENDENCY_SET python_libraries
    LIBRARY DESTINATION warpline_kernels COMPONENT python EXCLUDE_FROM_ALL)
endfunction()

warpline_python_module(cpu SOURCES native/cpu_device.cc
  LINK warpline_gemm_cpu warpline_head_cpu warpline_sampling_cpu warpline_screen_cpu)
if(WARPLINE_CUDA)
  warpline_python_module(cuda SOURCES native/cuda_device.cc native/cuda_kernels.cc native/cuda_rows.cu
    LINK warpline_gemm_cuda warpline_head_cuda warpline_sampling_cuda warpline_screen_cuda)
endif()

# Abseil and Highway travel in the wheel, so that it needs neither on the machine that runs it.
install(RUNTIME_DEPENDENCY_SET python_libraries
  PRE_INCLUDE_REGEXES "^lib(absl_|hwy)" PRE_EXCLUDE_REGEXES ".*"
  LIBRARY DESTINATION warpline_kernels/lib COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${families} DESTINATION warpline_kernels COMPONENT python EXCLUDE_FROM_ALL)
