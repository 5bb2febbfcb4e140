# What `cmake --install` and `cpack` deliver: the programs, the C++ client and the protos.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

foreach(program warpline warpline-server)
  if(TARGET ${program})
    # The CUDA libraries are often outside the loader's own path.
    set_target_properties(${program} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${program} COMPONENT programs)
  endif()
endforeach()

foreach(library checkpoint client codec grpc_bridge proto tensor tensor_file)
  set_target_properties(warpline_${library} PROPERTIES EXPORT_NAME ${library})
  install(TARGETS warpline_${library} EXPORT warpline COMPONENT development
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()
target_link_options(warpline_client INTERFACE $<INSTALL_INTERFACE:-L${WARPLINE_GRPC_LIBRARY_DIR}>)
install(DIRECTORY client/include/ tensor/include/ TYPE INCLUDE COMPONENT development)
install(DIRECTORY proto/warpline DESTINATION ${CMAKE_INSTALL_DATADIR}/warpline/proto
  COMPONENT development)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/warpline)
write_basic_package_version_file(warpline-config-version.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT warpline NAMESPACE warpline:: FILE warpline-targets.cmake DESTINATION ${package_dir}
  COMPONENT development)
install(FILES cmake/warpline-config.cmake ${PROJECT_BINARY_DIR}/warpline-config-version.cmake
  DESTINATION ${package_dir} COMPONENT development)

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT Warpline)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libabsl-dev, libgrpc++-dev, libprotobuf-dev, protobuf-compiler-grpc")
include(CPack)
