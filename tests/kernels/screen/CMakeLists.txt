find_package(hwy REQUIRED)

warpline_test(screen_test OPTIMIZE
  SOURCES cases_test.cc device.cc heads.cc property_test.cc real_test.cc rig.cc
  LINK warpline_screen_cpu warpline_sampling_cpu warpline_tensor_file hwy::hwy
       $<TARGET_NAME_IF_EXISTS:warpline_screen_cuda> $<TARGET_NAME_IF_EXISTS:warpline_sampling_cuda>)
