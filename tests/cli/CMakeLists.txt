warpline_test(cli_test SOURCES load_test.cc reference_test.cc LINK warpline_commands)
set_target_properties(cli_test PROPERTIES UNITY_BUILD ON)
