// Requests and replies on a leased Run stream, which carries one request at a time.
#ifndef WARPLINE_CLIENT_TRANSPORT_EXCHANGE_H_
#define WARPLINE_CLIENT_TRANSPORT_EXCHANGE_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "client/runtime/call_context.h"
#include "client/shared/loan.h"
#include "client/transport/stream_pool.h"
#include "proto/codec.h"
#include "warpline/types.h"
#include "warpline/v1/warpline.pb.h"

namespace warpline::client {

struct RowRange {
  int64_t first = 0;
  int64_t count = 0;
};

struct Request {
  // Puts `bytes` in `part` of the message, which has the fields `data` and `shared`.
  void Attach(absl::Cord bytes, auto& part) {
    if (std::optional<v1::SharedBytes> shared = loan ? loan->Input(bytes) : std::nullopt) {
      *part.mutable_shared() = *std::move(shared);
    } else {
      part.set_data(attachments.Add(std::move(bytes)));
    }
  }

  // Fills `tensor`, a part of the message, with rows of the caller's matrix.
  void Attach(CallContext& call, const MatrixView& matrix, RowRange rows, v1::Tensor& tensor);

  Loan* loan = nullptr;  // Without one, every byte goes through gRPC.
  v1::RunRequest message;
  Attachments attachments;
};

struct Reply {
  v1::RunResponse message;
  Attachments attachments;
};

// Sets the tag and the timeout first.
absl::Cord EncodeRequest(const CallContext& call, uint64_t tag, Request& request);
absl::StatusOr<Reply> DecodeReply(const absl::Cord& wire);

absl::Status Send(CallContext& call, StreamPool::Lease& lease, Request request);

// The next reply, or the error that it carries.
absl::StatusOr<Reply> Receive(CallContext& call, StreamPool::Lease& lease);

// Sends, and gives the first reply.
absl::StatusOr<Reply> Exchange(CallContext& call, StreamPool::Lease& lease, Request request);

// INVALID_ARGUMENT, naming `field`, for a matrix that cannot be sent or written.
absl::Status CheckShape(const char* field, DType dtype, int64_t rows, int64_t columns);
absl::Status CheckMatrix(const char* field, const MatrixView& matrix);
// The same for a matrix of any type, which the client converts.
absl::Status CheckMemory(const char* field, const MatrixView& matrix);

int64_t RowBytes(const auto& matrix) { return matrix.columns * ElementBytes(matrix.dtype); }

absl::Cord BorrowRows(CallContext& call, const MatrixView& matrix, RowRange rows);

TensorInfo FromProto(const v1::TensorInfo& info);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_EXCHANGE_H_
