find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(prometheus-cpp REQUIRED)
find_package(spdlog REQUIRED)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd)

warpline_library(backend
  SOURCES backend/cpu_backend.cc backend/gpu_presence.cc backend/self_check.cc
  PUBLIC warpline_tensor
  PRIVATE warpline_gemm_cpu warpline_sampling_cpu absl::str_format)
if(WARPLINE_CUDA)
  warpline_library(cuda_backend SOURCES backend/cuda_backend.cc
    PUBLIC warpline_gemm_cuda warpline_sampling_cuda ${CMAKE_DL_LIBS})
endif()

warpline_library(engine
  SOURCES store/arena.cc engine/batch_queue.cc engine/budget.cc engine/engine.cc
          store/weight_store.cc
  PUBLIC warpline_tensor Threads::Threads)

warpline_library(ops
  SOURCES store/catalog.cc ops/gemm.cc ops/operand.cc ops/preload.cc ops/sample.cc
          ops/sample_options.cc ops/upload.cc
  PUBLIC warpline_engine warpline_codec warpline_proto OpenSSL::Crypto absl::str_format
  PRIVATE warpline_gemm_cpu warpline_tensor_file)

warpline_library(observe
  SOURCES observe/admin_server.cc observe/log.cc observe/metrics.cc
  PUBLIC warpline_engine
  PRIVATE PkgConfig::microhttpd nlohmann_json::nlohmann_json prometheus-cpp::core spdlog::spdlog)

warpline_library(rpc
  SOURCES rpc/transport/acceptor.cc rpc/transport/address.cc rpc/transport/dispatcher.cc rpc/transport/grpc_call.cc rpc/health.cc rpc/transport/listener.cc
          rpc/native/protocol.cc rpc/native/service.cc rpc/transport/receive_gate.cc rpc/services.cc
          rpc/session/session.cc rpc/transport/spare_pollers.cc
          rpc/inference/inputs.cc rpc/inference/models.cc rpc/inference/protocol.cc
          rpc/inference/service.cc
  PUBLIC warpline_ops warpline_observe
  PRIVATE warpline_backend warpline_grpc_bridge warpline_proto_grpc warpline_inference_grpc
          warpline_health_grpc gRPC::grpc++_reflection OpenSSL::SSL)

warpline_library(server SOURCES flags.cc server.cc
  PUBLIC warpline_backend
  PRIVATE warpline_rpc absl::synchronization CLI11::CLI11)
# It runs once, and CLI11 takes three times as long to compile optimised.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O0)

warpline_program(warpline-server SOURCES main.cc
  LINK warpline_server $<TARGET_NAME_IF_EXISTS:warpline_cuda_backend>)
