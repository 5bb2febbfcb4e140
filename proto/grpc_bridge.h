// Conversions between gRPC's types and Abseil's. Bytes are shared, not copied.
#ifndef WARPLINE_PROTO_GRPC_BRIDGE_H_
#define WARPLINE_PROTO_GRPC_BRIDGE_H_

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include "absl/status/status.h"
#include "absl/strings/cord.h"

namespace warpline {

absl::Cord ToCord(const grpc::ByteBuffer& buffer);
grpc::ByteBuffer ToByteBuffer(absl::Cord bytes);

absl::Status FromGrpcStatus(const grpc::Status& status);
grpc::Status ToGrpcStatus(const absl::Status& status);

}  // namespace warpline

#endif  // WARPLINE_PROTO_GRPC_BRIDGE_H_
