#include "server/ops/gemm.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "server/ops/operand.h"
#include "server/ops/upload.h"
#include "server/store/catalog.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

absl::Cord CopyToCord(const std::byte* bytes, size_t size) {
  auto copy = std::make_unique_for_overwrite<char[]>(size);
  const absl::string_view view(copy.get(), size);
  std::memcpy(copy.get(), bytes, size);
  return absl::MakeCordFromExternal(view, [owner = std::move(copy)] {});
}

class GemmJob : public Job {
 public:
  GemmJob(Operand a, Room b, const Matrix& c, std::function<void(Reply)> emit)
      : Job({"gemm", b.weights.get(), {static_cast<int64_t>(c.dtype)}}, a.rows,
            {.input = b.weights->row_bytes(),
             .output = c.row_bytes(),
             .work = c.columns * b.weights->columns},
            StartsCall(a, b.weights.get())),
        a_(std::move(a)),
        b_(std::move(b)),
        c_(c),
        emit_(std::move(emit)),
        last_(Range(0, 0, absl::Cord())) {}

  std::vector<Command> Stage(Batch& batch, const Buffers& buffers) override {
    const Weights& b = *b_.weights;
    for (Piece& piece : batch.pieces) {
      piece.status = Of(piece).a_.CopyRows(piece.first, piece.rows, b.dtype,
                                           buffers.input.host + piece.launch_row * b.row_bytes());
    }
    if (b.rows == 0) return {};
    const int64_t capacity = std::min(Buffers::kInputBytes / std::max<int64_t>(b.row_bytes(), 1),
                                      Buffers::kOutputBytes / c_.row_bytes());
    return {Copy{buffers.input.host, buffers.input.device, batch.rows * b.row_bytes()},
            kernels::GemmArgs{.operand = b.dtype,
                              .result = c_.dtype,
                              .a = buffers.input.device,
                              .b = b.data[batch.device],
                              .c = buffers.output.device,
                              .m = batch.rows,
                              .n = b.rows,
                              .k = b.columns,
                              .c_stride = b.rows,
                              .row_capacity = capacity},
            Copy{buffers.output.device, buffers.output.host, batch.rows * c_.row_bytes()}};
  }

  void Collect(Batch& batch, const Buffers& buffers) override {
    for (const Piece& piece : batch.pieces) {
      if (!piece.status.ok()) continue;
      Of(piece).Deliver(piece, CopyToCord(buffers.output.host + piece.launch_row * c_.row_bytes(),
                                          piece.rows * c_.row_bytes()));
    }
  }

  Reply TakeLast() {
    const Lock lock(mutex_);
    return std::move(last_);
  }

 private:
  static GemmJob& Of(const Piece& piece) { return static_cast<GemmJob&>(*piece.job); }

  Reply Range(int64_t first, int64_t count, absl::Cord data) const {
    Reply reply;
    v1::GemmResponse& range = *reply.message.mutable_gemm();
    range.set_first_row(a_.first_row + first);
    range.mutable_c()->set_dtype(static_cast<v1::DType>(c_.dtype));
    range.mutable_c()->add_shape(count);
    range.mutable_c()->add_shape(c_.columns);
    range.mutable_c()->set_data(reply.attachments.Add(std::move(data)));
    return reply;
  }

  // Lanes finish ranges in any order, and callers get them in row order.
  void Deliver(const Piece& piece, absl::Cord data) {
    Reply reply = Range(piece.first, piece.rows, std::move(data));
    const Lock lock(mutex_);
    if (piece.first + piece.rows == rows()) {
      last_ = std::move(reply);
      return;
    }
    early_.emplace(piece.first, std::move(reply));
    while (auto next = early_.extract(emitted_rows_)) {
      emitted_rows_ += next.mapped().message.gemm().c().shape(0);
      emit_(std::move(next.mapped()));
    }
  }

  const Operand a_;
  const Room b_;
  const Matrix c_;
  const std::function<void(Reply)> emit_;
  Mutex mutex_;
  std::map<int64_t, Reply> early_ ABSL_GUARDED_BY(mutex_);  // By first row.
  int64_t emitted_rows_ ABSL_GUARDED_BY(mutex_) = 0;
  Reply last_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<Matrix> CheckResult(const v1::GemmRequest& request, const Operand& a, DType operand,
                                   int64_t n) {
  Matrix c{operand, a.rows, n};
  if (request.result_dtype() != v1::D_TYPE_UNSPECIFIED) {
    WARPLINE_ASSIGN_OR_RETURN(
        c.dtype, CheckDType("result_dtype", request.result_dtype(), {operand, DType::kF32}));
  }
  if (c.row_bytes() > kLaunchBytes) {
    return Invalid("result_dtype: a row of ", n, " ", DTypeName(c.dtype), " takes ", c.row_bytes(),
                   " bytes, and a reply holds at most ", kLaunchBytes);
  }
  return c;
}

}  // namespace

absl::StatusOr<Work> Gemm(const v1::GemmRequest& request, const OpContext& context) {
  if (!request.has_a()) return Invalid("a: missing; expected an [M, K] tensor");
  WARPLINE_ASSIGN_OR_RETURN(Operand a, CheckOperand("a", request.a(), context.attachments));
  a.first_row = request.first_row();

  Room b;
  Operand sent;
  if (request.has_b()) {
    WARPLINE_ASSIGN_OR_RETURN(sent, CheckOperand("b", request.b(), context.attachments));
  } else if (request.has_weights()) {
    WARPLINE_ASSIGN_OR_RETURN(b.weights, context.catalog.Find(request.weights()));
  } else {
    return Invalid("b: missing; send an [N, K] tensor in b, or name resident weights");
  }
  const Matrix& shape = request.has_b() ? static_cast<const Matrix&>(sent) : *b.weights;
  WARPLINE_ASSIGN_OR_RETURN(const DType operand,
                            CheckProduct(a, request.has_b() ? "b" : "weights", shape));
  WARPLINE_ASSIGN_OR_RETURN(const Matrix c, CheckResult(request, a, operand, shape.rows));
  WARPLINE_RETURN_IF_ERROR(context.admit(c.bytes()));

  Work work;
  if (request.has_b()) {
    WARPLINE_ASSIGN_OR_RETURN(
        b, context.catalog.Reserve(context.connection, {operand, sent.rows, sent.columns},
                                   Arena::End::kHigh));
    work.jobs.push_back(MakeWriteJob(std::move(sent), b.weights));
  }
  const auto job = std::make_shared<GemmJob>(std::move(a), std::move(b), c, context.emit);
  work.jobs.push_back(job);
  work.finish = [job] { return job->TakeLast(); };
  return work;
}

}  // namespace warpline::server
