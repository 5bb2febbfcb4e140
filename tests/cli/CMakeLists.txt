warpline_test(cli_test SOURCES lines_test.cc load_test.cc reference_test.cc LINK warpline_commands)
set_target_properties(cli_test PROPERTIES UNITY_BUILD ON)
