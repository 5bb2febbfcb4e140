warpline_test(client_test
  SOURCES bundles_test.cc lifetime_test.cc replicas_test.cc results_test.cc server_process.cc
          shared_test.cc transport_test.cc weights_test.cc
  LINK warpline::client absl::cord absl::synchronization gRPC::grpc++)

# Built here too, so that the linters see it.
add_executable(next_token ${PROJECT_SOURCE_DIR}/client/examples/cpp/next_token.cc)
target_link_libraries(next_token PRIVATE warpline::client)
