warpline_test(tensor_test SOURCES half_test.cc shape_test.cc tensor_file_test.cc LINK warpline_tensor_file)
set_target_properties(tensor_test PROPERTIES UNITY_BUILD ON)

add_executable(print-head print_head.cc)
target_link_libraries(print-head PRIVATE warpline_checkpoint absl::str_format)
