#include "client/upload.h"

#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/pieces.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

DType StoredAs(DType dtype, DType f32_as) { return dtype == DType::kF32 ? f32_as : dtype; }

void Describe(const Operand& operand, v1::TensorHeader& header) {
  header.set_dtype(static_cast<v1::DType>(operand.dtype));
  header.add_shape(operand.rows);
  header.add_shape(operand.columns);
  header.set_store_as(static_cast<v1::DType>(operand.stored_as));
}

}  // namespace

absl::StatusOr<Operand> Operand::From(const char* field, const MatrixView& matrix, DType f32_as) {
  WARPLINE_RETURN_IF_ERROR(CheckMatrix(field, matrix));
  return Operand{matrix.dtype, matrix.rows, matrix.columns, StoredAs(matrix.dtype, f32_as),
                 [matrix](Call& call, RowRange rows) { return BorrowRows(call, matrix, rows); }};
}

absl::StatusOr<Operand> Operand::From(const char* field, MatrixReader matrix, DType f32_as) {
  WARPLINE_RETURN_IF_ERROR(CheckShape(field, matrix.dtype, matrix.rows, matrix.columns));
  if (!matrix.read) return absl::InvalidArgumentError(absl::StrCat(field, ": read is not set"));
  Operand operand{matrix.dtype, matrix.rows, matrix.columns, StoredAs(matrix.dtype, f32_as)};
  operand.read = [matrix = std::move(matrix)](Call&, RowRange rows) -> absl::StatusOr<absl::Cord> {
    const auto bytes = static_cast<size_t>(rows.count * RowBytes(matrix));
    auto buffer = std::make_unique_for_overwrite<char[]>(bytes);
    WARPLINE_RETURN_IF_ERROR(matrix.read(rows.first, rows.count, buffer.get()));
    const absl::string_view view(buffer.get(), bytes);
    return absl::MakeCordFromExternal(view, [held = std::move(buffer)] {});
  };
  return operand;
}

absl::StatusOr<TensorInfo> PutWeights(const Session& session, Call& call, StreamPool::Lease& lease,
                                      const Operand& operand) {
  Pieces pieces(session, operand.rows, RowBytes(operand));
  pieces.Drain([&](RowRange rows) -> absl::Status {
    if (lease.stream().readable()) {
      // Only a refusal comes early. The server still expects the rest, so the stream is spent.
      const absl::Status refusal = Receive(call, lease).status();
      lease.set_idle(false);
      return refusal.ok() ? absl::InternalError("the server answered half an upload") : refusal;
    }
    Request request;
    v1::PutTensorRequest& put = *request.message.mutable_put();
    if (rows.first == 0) Describe(operand, *put.mutable_header());
    WARPLINE_ASSIGN_OR_RETURN(absl::Cord bytes, operand.read(call, rows));
    put.set_data(request.attachments.Add(std::move(bytes)));
    return Send(call, lease, std::move(request));
  });
  WARPLINE_RETURN_IF_ERROR(pieces.status());
  const absl::StatusOr<Reply> reply = Receive(call, lease);
  if (reply.ok()) return FromProto(reply->message.put().tensor());
  lease.set_idle(false);
  return reply.status();
}

absl::StatusOr<std::string> PutTemporary(Session& session, Call& call, StreamPool::Lease& owner,
                                         StreamPool::Lease& lease, const Operand& operand) {
  Request create;
  Describe(operand, *create.message.mutable_create_temporary());
  WARPLINE_ASSIGN_OR_RETURN(const Reply created, Exchange(call, owner, std::move(create)));
  owner.set_idle(false);
  const std::string& id = created.message.put().tensor().id();
  if (operand.rows == 0 || operand.columns == 0) return id;

  Pieces pieces(session, operand.rows, RowBytes(operand));
  const auto write_through = [&](StreamPool::Lease& stream) {
    pieces.Drain([&](RowRange rows) -> absl::Status {
      Request request;
      v1::WriteTemporary& write = *request.message.mutable_write_temporary();
      write.set_id(id);
      write.set_offset(rows.first * RowBytes(operand));
      WARPLINE_ASSIGN_OR_RETURN(absl::Cord bytes, operand.read(call, rows));
      write.set_data(request.attachments.Add(std::move(bytes)));
      const absl::Status status = Exchange(call, stream, std::move(request)).status();
      return absl::IsNotFound(status) ? absl::UnavailableError("an upload lost its stream")
                                      : status;
    });
  };
  session.helpers.Share([&] { write_through(lease); }, pieces.width() - 1,
                        [&] {
                          auto other = session.streams.Take(call, lease.replica());
                          if (other.ok()) write_through(*other);
                        });
  WARPLINE_RETURN_IF_ERROR(pieces.status());
  return id;
}

}  // namespace warpline::client
