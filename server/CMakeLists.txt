find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(prometheus-cpp REQUIRED)
find_package(spdlog REQUIRED)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd)

warpline_library(backend
  SOURCES backend/cpu_backend.cc backend/gpu_presence.cc backend/screen_check.cc
          backend/self_check.cc
  PUBLIC warpline_tensor
  PRIVATE warpline_gemm_cpu warpline_head_cpu warpline_sampling_cpu warpline_screen_cpu
          absl::str_format)
if(WARPLINE_CUDA)
  warpline_library(cuda_backend SOURCES backend/cuda_backend.cc
    PUBLIC warpline_gemm_cuda warpline_head_cuda warpline_sampling_cuda warpline_screen_cuda
           ${CMAKE_DL_LIBS})
endif()

warpline_library(engine SOURCES engine/batch_queue.cc engine/budget.cc engine/engine.cc
  PUBLIC warpline_tensor absl::cord Threads::Threads)

warpline_library(store
  SOURCES store/arena.cc store/catalog.cc store/compaction.cc store/screens.cc
          store/temporary.cc store/weight_store.cc
  PUBLIC warpline_engine OpenSSL::Crypto absl::str_format)

warpline_library(shared SOURCES shared/regions.cc PUBLIC warpline_engine)

file(GLOB operations CONFIGURE_DEPENDS ops/*.cc)
warpline_library(ops SOURCES ${operations}
  PUBLIC warpline_shared warpline_store warpline_codec warpline_proto warpline_sampling_options
         warpline_checkpoint
  PRIVATE warpline_backend warpline_gemm_cpu warpline_tensor_file)

warpline_library(observe
  SOURCES observe/admin_server.cc observe/log.cc observe/metrics.cc
  PUBLIC warpline_engine
  PRIVATE PkgConfig::microhttpd nlohmann_json::nlohmann_json prometheus-cpp::core spdlog::spdlog)

warpline_library(rpc
  SOURCES rpc/health.cc rpc/protocol.cc rpc/region_listener.cc rpc/services.cc
          rpc/inference/inputs.cc rpc/inference/models.cc rpc/inference/options.cc
          rpc/inference/outputs.cc rpc/inference/protocol.cc rpc/inference/service.cc
          rpc/inference/values.cc
          rpc/native/protocol.cc rpc/native/service.cc
          rpc/session/admission.cc rpc/session/open_request.cc rpc/session/session.cc
          rpc/session/uploads.cc
          rpc/transport/acceptor.cc rpc/transport/address.cc rpc/transport/connections.cc
          rpc/transport/dispatcher.cc rpc/transport/grpc_call.cc rpc/transport/listener.cc
          rpc/transport/receive_gate.cc rpc/transport/spare_pollers.cc rpc/transport/tls.cc
  PUBLIC warpline_ops warpline_observe
  PRIVATE warpline_backend warpline_grpc_bridge warpline_proto_grpc warpline_inference_grpc
          warpline_health_grpc gRPC::grpc++_reflection OpenSSL::SSL absl::hash absl::time)

warpline_library(server SOURCES flags.cc server.cc
  PUBLIC warpline_backend
  PRIVATE warpline_grpc_bridge warpline_rpc CLI11::CLI11)
# It runs once, and CLI11 takes three times as long to compile optimised.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O0)

if(WARPLINE_CUDA)
  warpline_library(gpu_report SOURCES gpu_report.cc
    PUBLIC warpline_cuda_backend PRIVATE warpline_backend warpline_ops warpline_timing)
endif()

warpline_program(warpline-server SOURCES main.cc
  LINK warpline_server $<TARGET_NAME_IF_EXISTS:warpline_gpu_report>)
