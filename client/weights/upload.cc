#include "client/weights/upload.h"

#include <memory>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/transport/pieces.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// `header` is a part of `request`.
void Describe(const WeightsContent& content, Request& request, v1::TensorHeader& header) {
  const PutOptions& put = content.put;
  header.set_dtype(static_cast<v1::DType>(content.dtype));
  header.add_shape(content.rows);
  header.add_shape(content.columns);
  header.set_store_as(static_cast<v1::DType>(content.stored_as()));
  header.set_name(put.name);
  if (put.scale) header.set_scale(*put.scale);
  if (put.soft_cap) header.set_soft_cap(*put.soft_cap);
  if (put.bias.empty()) return;
  v1::Tensor& bias = *header.mutable_bias();
  bias.set_dtype(v1::D_TYPE_F32);
  bias.add_shape(std::ssize(put.bias));
  // A copy, because gRPC may keep the bytes for longer than `content` lasts.
  bias.set_data(request.attachments.Add(absl::Cord(absl::string_view(
      reinterpret_cast<const char*>(put.bias.data()), put.bias.size() * sizeof(float)))));
}

// A 0.1.0 server ignores the fields that it does not know, and would serve a bare matrix.
absl::Status CheckUnderstood(const PutOptions& put, const TensorInfo& stored) {
  if ((put.name.empty() || !stored.names.empty()) && (put.bias.empty() || stored.has_bias) &&
      (put.scale.value_or(1) == 1 || stored.scale) && (!put.soft_cap || stored.soft_cap)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      "the server ignored the name, bias, scale or soft cap, so it is older than this client");
}

}  // namespace

absl::StatusOr<WeightsContent> WeightsContent::From(const char* field, const MatrixView& matrix,
                                                    PutOptions put) {
  WARPLINE_RETURN_IF_ERROR(CheckMatrix(field, matrix));
  return WeightsContent{
      matrix.dtype, matrix.rows, matrix.columns, std::move(put),
      [matrix](CallContext& call, RowRange rows) { return BorrowRows(call, matrix, rows); }};
}

absl::StatusOr<WeightsContent> WeightsContent::From(const char* field, MatrixReader matrix,
                                                    PutOptions put) {
  WARPLINE_RETURN_IF_ERROR(CheckShape(field, matrix.dtype, matrix.rows, matrix.columns));
  if (!matrix.read) return absl::InvalidArgumentError(absl::StrCat(field, ": read is not set"));
  WeightsContent content{matrix.dtype, matrix.rows, matrix.columns, std::move(put)};
  content.read = [matrix = std::move(matrix)](CallContext&,
                                              RowRange rows) -> absl::StatusOr<absl::Cord> {
    const auto bytes = static_cast<size_t>(rows.count * RowBytes(matrix));
    auto buffer = std::make_unique_for_overwrite<char[]>(bytes);
    if (absl::Status status = matrix.read(rows.first, rows.count, buffer.get()); !status.ok()) {
      // From the reader, these codes would be taken for a replica's, and the upload repeated.
      const bool misleading = absl::IsNotFound(status) || absl::IsUnavailable(status);
      return misleading ? absl::DataLossError(status.message()) : status;
    }
    const absl::string_view view(buffer.get(), bytes);
    return absl::MakeCordFromExternal(view, [held = std::move(buffer)] {});
  };
  return content;
}

absl::Status MatrixHasChanged() {
  return absl::FailedPreconditionError(
      "weights: a replica lacks them, and the matrix has changed since it was put; put it again");
}

absl::StatusOr<TensorInfo> PutWeights(CallContext& call, StreamPool::Lease& lease,
                                      const WeightsContent& content,
                                      std::vector<size_t>* fingerprints) {
  Pieces pieces({.connections = 1, .piece_bytes = content.piece_bytes}, content.rows,
                RowBytes(content));
  size_t piece = 0;
  pieces.Drain([&](RowRange rows) -> absl::Status {
    if (lease.stream().readable()) {
      // Only a refusal comes early. The server still expects the rest, so the stream is spent.
      const absl::Status refusal = Receive(call, lease).status();
      lease.set_idle(false);
      return refusal.ok() ? absl::InternalError("the server answered half an upload") : refusal;
    }
    Request request;
    v1::PutTensorRequest& put = *request.message.mutable_put();
    if (rows.first == 0) Describe(content, request, *put.mutable_header());
    WARPLINE_ASSIGN_OR_RETURN(absl::Cord bytes, content.read(call, rows));
    const auto fingerprint = [&] {
      return std::hash<std::string_view>()({bytes.Flatten().data(), bytes.size()});
    };
    if (content.fingerprints && (*content.fingerprints)[piece++] != fingerprint()) {
      return MatrixHasChanged();
    }
    if (fingerprints != nullptr) fingerprints->push_back(fingerprint());
    put.set_data(request.attachments.Add(std::move(bytes)));
    return Send(call, lease, std::move(request));
  });
  WARPLINE_RETURN_IF_ERROR(pieces.status());
  const absl::StatusOr<Reply> reply = Receive(call, lease);
  if (!reply.ok()) {
    lease.set_idle(false);
    return reply.status();
  }
  TensorInfo stored = FromProto(reply->message.put().tensor());
  WARPLINE_RETURN_IF_ERROR(CheckUnderstood(content.put, stored));
  return stored;
}

absl::StatusOr<std::string> PutTemporary(ClientCore& core, CallContext& call,
                                         StreamPool::Lease& owner, const WeightsContent& content) {
  Request create;
  Describe(content, create, *create.message.mutable_create_temporary());
  WARPLINE_ASSIGN_OR_RETURN(const Reply created, Exchange(call, owner, std::move(create)));
  owner.set_idle(false);
  WARPLINE_RETURN_IF_ERROR(CheckUnderstood(content.put, FromProto(created.message.put().tensor())));
  const std::string& id = created.message.put().tensor().id();
  if (content.rows == 0 || content.columns == 0) return id;

  Pieces pieces(core.options, content.rows, RowBytes(content));
  const auto write_through = [&](StreamPool::Lease& stream) {
    pieces.Drain([&](RowRange rows) -> absl::Status {
      Loan loan(core.shared, call, stream);
      Request request{&loan};
      v1::WriteTemporary& write = *request.message.mutable_write_temporary();
      write.set_id(id);
      write.set_offset(rows.first * RowBytes(content));
      WARPLINE_ASSIGN_OR_RETURN(absl::Cord bytes, content.read(call, rows));
      request.Attach(std::move(bytes), write);
      const absl::Status status = loan.Settle(Exchange(call, stream, std::move(request)).status());
      return absl::IsNotFound(status) ? absl::UnavailableError("an upload lost its stream")
                                      : status;
    });
  };
  core.helpers.Share([&] { write_through(owner); }, pieces.width() - 1,
                     [&] {
                       auto other = core.streams.Take(call, owner.replica());
                       if (other.ok()) write_through(*other);
                     });
  owner.set_idle(false);
  WARPLINE_RETURN_IF_ERROR(pieces.status());
  return id;
}

}  // namespace warpline::client
