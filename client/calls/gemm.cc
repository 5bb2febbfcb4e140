#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/calls/operations.h"
#include "client/calls/pieces.h"
#include "client/weights/weights_source.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

absl::Status WrongResultShape(const GemmArgs& args, int64_t n) {
  return absl::InvalidArgumentError(
      absl::StrCat("gemm: c is ", ShapeText({args.c.rows, args.c.columns}), " but the result is ",
                   ShapeText({args.a.rows, n})));
}

// Checks here what the server could only report in terms of a piece.
absl::Status Check(const GemmArgs& args) {
  const bool has_source = WeightsSource::Of(args.weights) != nullptr;
  if (args.b.has_value() == (has_source || !args.weights.id().empty())) {
    return absl::InvalidArgumentError("gemm: set exactly one of b and weights");
  }
  const MutableMatrixView& c = args.c;
  WARPLINE_RETURN_IF_ERROR(CheckMatrix("a", args.a));
  WARPLINE_RETURN_IF_ERROR(CheckMatrix("c", {c.dtype, c.rows, c.columns, c.data}));
  if (args.b) WARPLINE_RETURN_IF_ERROR(CheckMatrix("b", *args.b));

  int64_t n = c.columns;
  if (args.b || has_source) {
    n = args.b ? args.b->rows : args.weights.info().rows;
    const int64_t k = args.b ? args.b->columns : args.weights.info().columns;
    if (k != args.a.columns) {
      return absl::InvalidArgumentError(
          absl::StrCat("gemm: a is ", ShapeText({args.a.rows, args.a.columns}), " but b is ",
                       ShapeText({n, k}), "; b must be [N, ", args.a.columns, "], since C = A·Bᵀ"));
    }
  }
  return c.rows == args.a.rows && c.columns == n ? absl::OkStatus() : WrongResultShape(args, n);
}

// Copies the replies for `rows` into the caller's result.
absl::StatusOr<v1::Timing> ReceiveRows(CallContext& call, StreamPool::Lease& lease,
                                       const GemmArgs& args, RowRange rows) {
  const int64_t row_bytes = RowBytes(args.c);
  for (;;) {
    WARPLINE_ASSIGN_OR_RETURN(const Reply reply, Receive(call, lease));
    const v1::GemmResponse& gemm = reply.message.gemm();
    const auto& shape = gemm.c().shape();
    if (shape.size() == 2 && shape[1] != args.c.columns) return WrongResultShape(args, shape[1]);
    const absl::Cord bytes = reply.attachments.Get(gemm.c().data());
    if (shape.size() != 2 || shape[0] < 0 || shape[0] > rows.count ||
        gemm.first_row() != args.first_row + rows.first ||
        std::cmp_not_equal(bytes.size(), shape[0] * row_bytes) ||
        (reply.message.done() && shape[0] != rows.count)) {
      return absl::InternalError("the server's reply does not have the rows that were asked for");
    }
    CopyBytes(bytes, static_cast<char*>(args.c.data) + rows.first * row_bytes);
    if (reply.message.done()) return gemm.timing();
    rows = {rows.first + shape[0], rows.count - shape[0]};
  }
}

}  // namespace

absl::StatusOr<GemmResult> Gemm(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                const GemmArgs& args) {
  WARPLINE_RETURN_IF_ERROR(Check(args));
  Pieces pieces(*core, args.a.rows, std::max(RowBytes(args.a), RowBytes(args.c)));
  const bool b_is_temporary = args.b && (pieces.width() > 1 || args.b->rows * RowBytes(*args.b) >
                                                                   core->options.piece_bytes);
  Weights weights = args.weights;
  if (b_is_temporary) {
    const DType f32_as = args.a.dtype == DType::kBF16 ? DType::kBF16 : DType::kF16;
    WARPLINE_ASSIGN_OR_RETURN(WeightsContent content, WeightsContent::From("b", *args.b, f32_as));
    weights = WeightsSource::Temporary(std::move(content), core);
  }

  const auto run = [&](StreamPool::Lease& lease, RowRange rows,
                       const std::string& weights_id) -> absl::StatusOr<v1::Timing> {
    Request request;
    v1::GemmRequest& gemm = *request.message.mutable_gemm();
    request.Attach(call, args.a, rows, *gemm.mutable_a());
    if (weights_id.empty()) {
      request.Attach(call, *args.b, {0, args.b->rows}, *gemm.mutable_b());
    } else {
      gemm.set_weights(weights_id);
    }
    gemm.set_result_dtype(static_cast<v1::DType>(args.c.dtype));
    gemm.set_first_row(args.first_row + rows.first);
    WARPLINE_RETURN_IF_ERROR(Send(call, lease, std::move(request)));
    return ReceiveRows(call, lease, args, rows);
  };
  const absl::StatusOr<Timing> timing = RunPieces(*core, call, pieces, weights, run);
  if (b_is_temporary) WeightsSource::Of(weights)->Drop(call);
  WARPLINE_RETURN_IF_ERROR(timing.status());
  return GemmResult{*timing};
}

}  // namespace warpline::client
