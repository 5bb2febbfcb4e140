warpline_test(rpc_test SOURCES receive_gate_test.cc LINK warpline_rpc)
