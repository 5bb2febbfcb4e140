add_subdirectory(gemm)
add_subdirectory(sampling)
add_subdirectory(screen)
add_subdirectory(wire)
