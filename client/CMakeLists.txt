warpline_library(client
  SOURCES async_calls.cc call.cc client.cc exchange.cc gemm.cc manage.cc pieces.cc sample.cc
          session.cc stream_pool.cc transport.cc upload.cc weights_source.cc workers.cc
  PUBLIC warpline_tensor absl::statusor absl::time
  PRIVATE warpline_codec warpline_grpc_bridge warpline_proto Threads::Threads)
target_include_directories(warpline_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(warpline_client PUBLIC cxx_std_20)
add_library(warpline::client ALIAS warpline_client)

if(WARPLINE_CLI)
  add_subdirectory(cli)
endif()
