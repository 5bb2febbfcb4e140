#include "server/rpc/protocol.h"

#include "server/base/errors.h"

namespace warpline::server {

Reply ErrorReply(const absl::Status& status) {
  Reply reply;
  v1::Error& error = *reply.message.mutable_error();
  error.set_code(status.raw_code());
  error.set_message(std::string(status.message()));
  error.set_retryable(IsRetryable(status));
  return reply;
}

absl::Status StatusOf(const Reply& reply) {
  const v1::Error& error = reply.message.error();
  absl::Status status(static_cast<absl::StatusCode>(error.code()), error.message());
  if (error.retryable()) status.SetPayload(kRetryable, absl::Cord());
  return status;
}

const google::protobuf::FieldDescriptor& RequestField(const Operation& operation) {
  return *v1::RunRequest::descriptor()->FindFieldByNumber(operation.kind);
}

const google::protobuf::FieldDescriptor& ResponseField(const Operation& operation) {
  return *v1::RunResponse::descriptor()->FindFieldByName(RequestField(operation).name());
}

}  // namespace warpline::server
