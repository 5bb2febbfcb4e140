warpline_test(head_test OPTIMIZE SOURCES head_test.cc
  LINK warpline_head_cpu $<TARGET_NAME_IF_EXISTS:warpline_head_cuda>)
