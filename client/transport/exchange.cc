#include "client/transport/exchange.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

absl::Status CheckType(const char* field, DType dtype) {
  if (v1::DType_IsValid(static_cast<int>(dtype)) && ElementBytes(dtype) > 0)
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      field, ": ", DTypeName(dtype), " cannot be sent; the types are f32, f16, bf16 and i32"));
}

absl::Status CheckSize(const char* field, DType dtype, int64_t rows, int64_t columns) {
  // A matrix with no rows still has a row size.
  const auto bytes = TensorBytes(dtype, {rows == 0 ? 1 : rows, columns});
  if (bytes.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, ": ", bytes.status().message()));
}

}  // namespace

void Request::Attach(CallContext& call, const MatrixView& matrix, RowRange rows,
                     v1::Tensor& tensor) {
  tensor.set_dtype(static_cast<v1::DType>(matrix.dtype));
  tensor.add_shape(rows.count);
  tensor.add_shape(matrix.columns);
  Attach(BorrowRows(call, matrix, rows), tensor);
}

absl::Cord EncodeRequest(const CallContext& call, uint64_t tag, Request& request) {
  request.message.set_tag(tag);
  if (call.deadline() != absl::InfiniteFuture()) {
    request.message.set_timeout_us(
        std::max<int64_t>(1, absl::ToInt64Microseconds(call.deadline() - Now())));
  }
  return Encode(request.message, request.attachments);
}

absl::StatusOr<Reply> DecodeReply(const absl::Cord& wire) {
  Reply reply;
  WARPLINE_ASSIGN_OR_RETURN(reply.attachments, Decode(wire, reply.message));
  return reply;
}

absl::Status Send(CallContext& call, StreamPool::Lease& lease, Request request) {
  lease.set_idle(false);
  return lease.stream().Send(call, EncodeRequest(call, lease.stream().tag(), request));
}

absl::StatusOr<Reply> Receive(CallContext& call, StreamPool::Lease& lease) {
  WARPLINE_ASSIGN_OR_RETURN(const absl::Cord wire, lease.stream().Receive(call));
  WARPLINE_ASSIGN_OR_RETURN(Reply reply, DecodeReply(wire));
  const v1::Error& error = reply.message.error();
  // A server that has lost its device answers without waiting for the work to stop.
  lease.set_idle(reply.message.done() &&
                 error.code() != static_cast<int>(absl::StatusCode::kUnavailable));
  if (!reply.message.has_error()) return reply;
  const absl::Status status(static_cast<absl::StatusCode>(error.code()), error.message());
  return error.retryable() ? MarkRetryable(status) : status;
}

absl::StatusOr<Reply> Exchange(CallContext& call, StreamPool::Lease& lease, Request request) {
  WARPLINE_RETURN_IF_ERROR(Send(call, lease, std::move(request)));
  return Receive(call, lease);
}

absl::Status CheckShape(const char* field, DType dtype, int64_t rows, int64_t columns) {
  WARPLINE_RETURN_IF_ERROR(CheckType(field, dtype));
  return CheckSize(field, dtype, rows, columns);
}

absl::Status CheckMatrix(const char* field, const MatrixView& matrix) {
  WARPLINE_RETURN_IF_ERROR(CheckType(field, matrix.dtype));
  return CheckMemory(field, matrix);
}

absl::Status CheckMemory(const char* field, const MatrixView& matrix) {
  WARPLINE_RETURN_IF_ERROR(CheckSize(field, matrix.dtype, matrix.rows, matrix.columns));
  if (matrix.data != nullptr || matrix.rows * matrix.columns == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      field, ": the shape is ", ShapeText({matrix.rows, matrix.columns}), " but data is null"));
}

absl::Cord BorrowRows(CallContext& call, const MatrixView& matrix, RowRange rows) {
  return call.Borrow(static_cast<const char*>(matrix.data) + rows.first * RowBytes(matrix),
                     rows.count * RowBytes(matrix));
}

TensorInfo FromProto(const v1::TensorInfo& info) {
  const bool is_matrix = info.shape_size() == 2;
  const auto given = [](bool has, float value) {
    return has ? std::optional(value) : std::nullopt;
  };
  return {.id = info.id(),
          .names = {info.names().begin(), info.names().end()},
          .dtype = static_cast<DType>(info.dtype()),
          .rows = is_matrix ? info.shape(0) : 0,
          .columns = is_matrix ? info.shape(1) : 0,
          .has_bias = info.has_bias(),
          .scale = given(info.has_scale(), info.scale()),
          .soft_cap = given(info.has_soft_cap(), info.soft_cap()),
          .preloaded = info.preloaded(),
          .age_seconds = info.age_seconds(),
          .idle_seconds = given(info.has_idle_seconds(), info.idle_seconds())};
}

}  // namespace warpline::client
