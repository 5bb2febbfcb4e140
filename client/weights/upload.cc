#include "client/weights/upload.h"

#include <memory>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/transport/pieces.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

DType StoredAs(DType dtype, DType f32_as) { return dtype == DType::kF32 ? f32_as : dtype; }

void Describe(const WeightsContent& content, v1::TensorHeader& header) {
  header.set_dtype(static_cast<v1::DType>(content.dtype));
  header.add_shape(content.rows);
  header.add_shape(content.columns);
  header.set_store_as(static_cast<v1::DType>(content.stored_as));
}

}  // namespace

absl::StatusOr<WeightsContent> WeightsContent::From(const char* field, const MatrixView& matrix,
                                                    DType f32_as) {
  WARPLINE_RETURN_IF_ERROR(CheckMatrix(field, matrix));
  return WeightsContent{
      matrix.dtype, matrix.rows, matrix.columns, StoredAs(matrix.dtype, f32_as),
      [matrix](CallContext& call, RowRange rows) { return BorrowRows(call, matrix, rows); }};
}

absl::StatusOr<WeightsContent> WeightsContent::From(const char* field, MatrixReader matrix,
                                                    DType f32_as) {
  WARPLINE_RETURN_IF_ERROR(CheckShape(field, matrix.dtype, matrix.rows, matrix.columns));
  if (!matrix.read) return absl::InvalidArgumentError(absl::StrCat(field, ": read is not set"));
  WeightsContent content{matrix.dtype, matrix.rows, matrix.columns, StoredAs(matrix.dtype, f32_as)};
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
    if (rows.first == 0) Describe(content, *put.mutable_header());
    WARPLINE_ASSIGN_OR_RETURN(absl::Cord bytes, content.read(call, rows));
    const size_t fingerprint =
        std::hash<std::string_view>()({bytes.Flatten().data(), bytes.size()});
    if (content.fingerprints && (*content.fingerprints)[piece++] != fingerprint) {
      return MatrixHasChanged();
    }
    if (fingerprints != nullptr) fingerprints->push_back(fingerprint);
    put.set_data(request.attachments.Add(std::move(bytes)));
    return Send(call, lease, std::move(request));
  });
  WARPLINE_RETURN_IF_ERROR(pieces.status());
  const absl::StatusOr<Reply> reply = Receive(call, lease);
  if (reply.ok()) return FromProto(reply->message.put().tensor());
  lease.set_idle(false);
  return reply.status();
}

absl::StatusOr<std::string> PutTemporary(ClientCore& core, CallContext& call,
                                         StreamPool::Lease& owner, const WeightsContent& content) {
  Request create;
  Describe(content, *create.message.mutable_create_temporary());
  WARPLINE_ASSIGN_OR_RETURN(const Reply created, Exchange(call, owner, std::move(create)));
  owner.set_idle(false);
  const std::string& id = created.message.put().tensor().id();
  if (content.rows == 0 || content.columns == 0) return id;

  Pieces pieces(core.options, content.rows, RowBytes(content));
  const auto write_through = [&](StreamPool::Lease& stream) {
    pieces.Drain([&](RowRange rows) -> absl::Status {
      Request request;
      v1::WriteTemporary& write = *request.message.mutable_write_temporary();
      write.set_id(id);
      write.set_offset(rows.first * RowBytes(content));
      WARPLINE_ASSIGN_OR_RETURN(absl::Cord bytes, content.read(call, rows));
      write.set_data(request.attachments.Add(std::move(bytes)));
      const absl::Status status = Exchange(call, stream, std::move(request)).status();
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
