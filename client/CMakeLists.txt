find_package(OpenSSL REQUIRED)

warpline_library(client
  SOURCES client.cc
          calls/allowed_mask.cc calls/flight.cc calls/gemm.cc calls/manage.cc calls/put.cc
          calls/run_pieces.cc calls/sample.cc calls/score.cc calls/top.cc
          runtime/async_calls.cc runtime/call_context.cc runtime/fork_guard.cc runtime/workers.cc
          shared/block.cc shared/loan.cc shared/region_link.cc shared/shared_memory.cc
          transport/bundler.cc transport/carrier.cc transport/seat.cc
          transport/client_core.cc transport/exchange.cc transport/liveness.cc transport/pieces.cc
          transport/socket_finder.cc transport/sockets.cc transport/stream_pool.cc
          transport/target.cc transport/tls.cc transport/transport.cc
          weights/head_file.cc weights/upload.cc weights/weights_source.cc
  PUBLIC warpline_tensor absl::statusor absl::time
  PRIVATE warpline_checkpoint warpline_codec warpline_grpc_bridge warpline_proto
          OpenSSL::Crypto Threads::Threads)
target_include_directories(warpline_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(warpline_client PUBLIC cxx_std_20)
add_library(warpline::client ALIAS warpline_client)

if(WARPLINE_CLI)
  add_subdirectory(cli)
endif()
