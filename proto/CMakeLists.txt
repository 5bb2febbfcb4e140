set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

# Makes warpline_NAME (messages) and warpline_NAME_grpc (stubs) from STEM.proto.
function(warpline_proto_library name stem)
  set(out ${generated}/${stem})
  add_custom_command(
    OUTPUT ${out}.pb.cc ${out}.pb.h ${out}.grpc.pb.cc ${out}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated}
            --grpc_out=${generated} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            ${CMAKE_CURRENT_SOURCE_DIR}/${stem}.proto
    DEPENDS ${stem}.proto)
  warpline_library(${name} SOURCES ${out}.pb.cc PUBLIC protobuf::libprotobuf)
  target_include_directories(warpline_${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
  warpline_library(${name}_grpc SOURCES ${out}.grpc.pb.cc PUBLIC warpline_${name} gRPC::grpc++)
  # Payloads never pass through the stubs, and they compile in a third of the time this way.
  target_compile_options(warpline_${name}_grpc PRIVATE -O0)
endfunction()

warpline_proto_library(proto warpline/v1/warpline)
if(WARPLINE_SERVER)
  warpline_proto_library(health grpc/health/v1/health)
  warpline_proto_library(inference inference/inference)
endif()
warpline_library(codec SOURCES codec.cc region_socket.cc
  PUBLIC absl::cord absl::statusor absl::strings protobuf::libprotobuf)
warpline_library(grpc_bridge SOURCES grpc_bridge.cc grpc_setup.cc
  PUBLIC absl::cord absl::status gRPC::grpc++
  PRIVATE absl::synchronization $<TARGET_NAME_IF_EXISTS:absl::log_globals>
          $<TARGET_NAME_IF_EXISTS:absl::log_initialize>)
