#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/calls/operations.h"
#include "client/calls/run_pieces.h"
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

absl::Status CheckArguments(const GemmArgs& args) {
  const bool has_weights = WeightsSource::Of(args.weights) != nullptr || !args.weights.id().empty();
  if (args.b.has_value() == has_weights) {
    return absl::InvalidArgumentError("gemm: set exactly one of b and weights");
  }
  const MutableMatrixView& c = args.c;
  WARPLINE_RETURN_IF_ERROR(CheckMatrix("a", args.a));
  WARPLINE_RETURN_IF_ERROR(CheckMatrix("c", {c.dtype, c.rows, c.columns, c.data}));
  return args.b ? CheckMatrix("b", *args.b) : absl::OkStatus();
}

// Checks here what the server could only report in terms of a piece.
absl::Status CheckShapes(const GemmArgs& args, const Weights& weights) {
  const MutableMatrixView& c = args.c;
  int64_t n = c.columns;
  if (args.b || WeightsSource::HasShape(weights)) {
    n = args.b ? args.b->rows : weights.info().rows;
    const int64_t k = args.b ? args.b->columns : weights.info().columns;
    if (k != args.a.columns) {
      return absl::InvalidArgumentError(
          absl::StrCat("gemm: a is ", ShapeText({args.a.rows, args.a.columns}), " but b is ",
                       ShapeText({n, k}), "; b must be [N, ", args.a.columns, "], since C = A·Bᵀ"));
    }
  }
  return c.rows == args.a.rows && c.columns == n ? absl::OkStatus() : WrongResultShape(args, n);
}

// Copies the replies for `rows` into the caller's result, unless the rows come through `shared`
// memory.
absl::StatusOr<PieceReply> ReceiveRows(CallContext& call, StreamPool::Lease& lease,
                                       const GemmArgs& args, RowRange rows, bool shared) {
  const int64_t row_bytes = RowBytes(args.c);
  for (;;) {
    WARPLINE_ASSIGN_OR_RETURN(const Reply reply, Receive(call, lease));
    const v1::GemmResponse& gemm = reply.message.gemm();
    const auto& shape = gemm.c().shape();
    if (shape.size() == 2 && shape[1] != args.c.columns) return WrongResultShape(args, shape[1]);
    const absl::Cord bytes = reply.attachments.Get(gemm.c().data());
    if (shape.size() != 2 || shape[0] < 0 || shape[0] > rows.count ||
        gemm.first_row() != args.first_row + rows.first ||
        std::cmp_not_equal(bytes.size(), shared ? 0 : shape[0] * row_bytes) ||
        (reply.message.done() && shape[0] != rows.count)) {
      return absl::InternalError("the server's reply does not have the rows that were asked for");
    }
    CopyBytes(bytes, static_cast<char*>(args.c.data) + rows.first * row_bytes);
    if (reply.message.done()) return PieceReply{gemm.timing(), gemm.weights()};
    rows = {rows.first + shape[0], rows.count - shape[0]};
  }
}

bool InPlace(SharedMemory& shared, CallContext& call, const GemmArgs& args) {
  return shared.InPlace(call, args.c.data, args.c.rows * RowBytes(args.c), /*overwritten=*/true) &&
         shared.InPlace(call, args.a.data, args.a.rows * RowBytes(args.a));
}

Pieces Cut(const ClientCore& core, const GemmArgs& args, bool in_place) {
  return {core.Cutting(in_place), args.a.rows, std::max(RowBytes(args.a), RowBytes(args.c))};
}

// `weights` take the place of those in `args`. If there are none, B goes with each piece.
absl::StatusOr<GemmResult> Multiply(ClientCore& core, CallContext& call, const GemmArgs& args,
                                    const Weights& weights, bool in_place) {
  WARPLINE_RETURN_IF_ERROR(CheckShapes(args, weights));
  const auto run = [&](StreamPool::Lease& lease, const Piece& piece) -> absl::StatusOr<PieceReply> {
    const auto& [rows, weights_id, priority, loan] = piece;
    Request request{loan};
    request.message.set_priority(priority);
    v1::GemmRequest& gemm = *request.message.mutable_gemm();
    request.Attach(call, args.a, rows, *gemm.mutable_a());
    if (weights_id.empty()) {
      request.Attach(call, *args.b, {0, args.b->rows}, *gemm.mutable_b());
    } else {
      gemm.set_weights(weights_id);
    }
    gemm.set_result_dtype(static_cast<v1::DType>(args.c.dtype));
    gemm.set_refuse_overflow(args.refuse_overflow);
    gemm.set_first_row(args.first_row + rows.first);
    const int64_t row_bytes = RowBytes(args.c);
    const std::optional<v1::SharedBytes> into = loan->Output(
        static_cast<char*>(args.c.data) + rows.first * row_bytes, rows.count * row_bytes);
    if (into) *gemm.mutable_into() = *into;
    WARPLINE_RETURN_IF_ERROR(Send(call, lease, std::move(request)));
    return ReceiveRows(call, lease, args, rows, into.has_value());
  };
  Pieces pieces = Cut(core, args, in_place);
  WARPLINE_ASSIGN_OR_RETURN(PiecesResult done, RunPieces(core, call, pieces, weights, run));
  return GemmResult{done.timing, std::move(done.weights)};
}

absl::StatusOr<GemmResult> Run(const std::shared_ptr<ClientCore>& core, CallContext& call,
                               const GemmArgs& args, bool in_place) {
  const bool several = Cut(*core, args, in_place).several();
  absl::StatusOr<GemmResult> result;
  if (args.b && (several || args.b->rows * RowBytes(*args.b) > core->options.piece_bytes)) {
    const DType f32_as = args.a.dtype == DType::kBF16 ? DType::kBF16 : DType::kF16;
    WARPLINE_ASSIGN_OR_RETURN(WeightsContent content,
                              WeightsContent::From("b", *args.b, {.f32_as = f32_as}));
    const Weights temporary = WeightsSource::Temporary(std::move(content), core);
    result = Multiply(*core, call, args, temporary, in_place);
    WeightsSource::Of(temporary)->Release(call);
    return result;
  }
  WARPLINE_RETURN_IF_ERROR(
      WithOneVersion(core, call, args.weights, several, [&](const Weights& weights) {
        result = Multiply(*core, call, args, weights, in_place);
        return result.status();
      }));
  return result;
}

}  // namespace

absl::StatusOr<GemmResult> Gemm(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                const GemmArgs& args) {
  WARPLINE_RETURN_IF_ERROR(CheckArguments(args));
  return RunInPlaceIfAble(InPlace(core->shared, call, args),
                          [&](bool in_place) { return Run(core, call, args, in_place); });
}

}  // namespace warpline::client
