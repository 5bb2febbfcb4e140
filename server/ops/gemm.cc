// Gemm: C = A * transpose(B), with B resident or sent with the call.

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "kernels/gemm/round.h"
#include "server/backend/self_check.h"
#include "server/ops/operand.h"
#include "server/ops/operation.h"
#include "server/ops/product.h"
#include "server/ops/stager.h"
#include "server/ops/upload.h"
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
  // C goes to `into` if that is set, and otherwise into replies.
  GemmJob(Operand a, std::shared_ptr<const Weights> b, const Matrix& c, SharedRange into,
          bool refuse_overflow, const OpContext& context)
      : Job({"gemm", b.get(), {static_cast<int64_t>(c.dtype)}}, a.rows,
            {.input = b->row_bytes(),
             .output = c.row_bytes(),
             .scratch = b->is_plain() ? 0 : SumsRowBytes(*b),
             .work = c.columns * b->columns},
            context.PriorityOf(a.first_row, b.get())),
        a_(std::move(a)),
        b_(std::move(b)),
        c_(c),
        into_(std::move(into)),
        refuse_overflow_(refuse_overflow),
        emit_(context.emit),
        last_(Range(0, into_.start ? c.rows : 0, absl::Cord())) {}

  std::vector<Command> Stage(Batch& batch, const Buffers& buffers) override {
    const Weights& b = *b_;
    Stager in(buffers.input);
    Stager out(buffers.output);
    for (Piece& piece : batch.pieces) {
      const GemmJob& job = Of(piece);
      const int64_t offset = piece.launch_row * b.row_bytes();
      // The check for overflow reads A on the host.
      piece.status =
          job.refuse_overflow_
              ? job.a_.CopyRows(piece.first, piece.rows, b.dtype, buffers.input.host + offset)
              : in.AddRows(job.a_, piece.first, piece.rows, b.dtype, offset);
      piece.status.Update(b.CheckNotRoundedAway("b"));
      // A failed piece's rows of C come from what an earlier launch left in the buffer.
      if (piece.status.ok() && job.DeviceDelivers(piece)) {
        out.Bypass(piece.launch_row * c_.row_bytes(), piece.rows * c_.row_bytes(), job.Into(piece));
      }
    }
    std::vector<Command> commands;
    if (b.rows == 0) return commands;
    in.AddUploads(batch.rows * b.row_bytes(), commands);
    AddKernels(batch, buffers, commands);
    out.AddDownloads(batch.rows * c_.row_bytes(), commands);
    return commands;
  }

  void Collect(Batch& batch, const Buffers& buffers) override {
    for (Piece& piece : batch.pieces) {
      const std::byte* a = buffers.input.host + piece.launch_row * b_->row_bytes();
      const std::byte* c = buffers.output.host + piece.launch_row * c_.row_bytes();
      if (piece.status.ok()) piece.status = Of(piece).CheckOverflow(piece, a, c);
      if (piece.status.ok()) Of(piece).Deliver(piece, c);
    }
  }

  Reply TakeLast() {
    const Lock lock(mutex_);
    return std::move(last_);
  }

 private:
  static GemmJob& Of(const Piece& piece) { return static_cast<GemmJob&>(*piece.job); }

  // Whether the piece's rows of C go straight from the device to shared memory.
  bool DeviceDelivers(const Piece& piece) const {
    return into_.start && !refuse_overflow_ && Stager::WorthBypassing(piece.rows * c_.row_bytes());
  }
  std::byte* Into(const Piece& piece) const {
    return into_.start.get() + piece.first * c_.row_bytes();
  }

  void AddKernels(const Batch& batch, const Buffers& buffers,
                  std::vector<Command>& commands) const {
    if (b_->is_plain()) {
      commands.emplace_back(
          Product(*b_, batch, buffers,
                  {c_.dtype, buffers.output.device, c_.row_bytes(), Buffers::kOutputBytes}));
      return;
    }
    const kernels::GemmArgs sums = SumsInScratch(*b_, batch, buffers);
    commands.emplace_back(sums);
    commands.emplace_back(kernels::LogitsArgs{.head = b_->transform(batch.device),
                                              .sums = static_cast<const float*>(sums.c),
                                              .sums_stride = sums.c_stride,
                                              .result = c_.dtype,
                                              .logits = buffers.output.device,
                                              .logits_stride = c_.columns,
                                              .rows = batch.rows,
                                              .columns = c_.columns});
  }

  Reply Range(int64_t first, int64_t count, absl::Cord data) const {
    Reply reply;
    v1::GemmResponse& range = *reply.message.mutable_gemm();
    range.set_weights(b_->id);
    range.set_first_row(a_.first_row + first);
    range.mutable_c()->set_dtype(static_cast<v1::DType>(c_.dtype));
    range.mutable_c()->add_shape(count);
    range.mutable_c()->add_shape(c_.columns);
    range.mutable_c()->set_data(reply.attachments.Add(std::move(data)));
    return reply;
  }

  // `a` and `c` are the piece's rows. An infinity that A brought with it is no overflow.
  absl::Status CheckOverflow(const Piece& piece, const std::byte* a, const std::byte* c) const {
    const auto infinite = [this](const std::byte* start, int64_t count) {
      return kernels::HasInfinity(
          {reinterpret_cast<const uint16_t*>(start), static_cast<size_t>(count)}, c_.dtype);
    };
    if (!refuse_overflow_ || !infinite(c, piece.rows * c_.columns)) return absl::OkStatus();
    for (int64_t i = 0; i < piece.rows; ++i) {
      if (infinite(c + i * c_.row_bytes(), c_.columns) &&
          !infinite(a + i * b_->row_bytes(), b_->columns)) {
        return Invalid("result_dtype: row ", a_.first_row + piece.first + i,
                       " of the result overflows ", DTypeName(c_.dtype),
                       ", which the operands were rounded to; set result_dtype to f32");
      }
    }
    return absl::OkStatus();
  }

  void Deliver(const Piece& piece, const std::byte* c) {
    const int64_t bytes = piece.rows * c_.row_bytes();
    if (!into_.start) return Emit(piece, CopyToCord(c, bytes));
    if (!DeviceDelivers(piece)) std::memcpy(Into(piece), c, bytes);
  }

  // Lanes finish ranges in any order, and callers get them in row order. A range counts as emitted
  // only afterwards, so no other lane can emit the next one while the lock is released.
  void Emit(const Piece& piece, absl::Cord data) {
    Reply reply = Range(piece.first, piece.rows, std::move(data));
    Lock lock(mutex_);
    if (piece.first + piece.rows == rows()) {
      last_ = std::move(reply);
      return;
    }
    early_.emplace(piece.first, std::move(reply));
    while (auto next = early_.extract(emitted_rows_)) {
      const int64_t count = next.mapped().message.gemm().c().shape(0);
      lock.unlock();
      emit_(std::move(next.mapped()));
      lock.lock();
      emitted_rows_ += count;
    }
  }

  const Operand a_;
  const std::shared_ptr<const Weights> b_;
  const Matrix c_;
  const SharedRange into_;
  const bool refuse_overflow_;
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

bool RefusesOverflow(const v1::GemmRequest& request, const Matrix& c) {
  const bool we_chose_the_type =
      request.a().dtype() == v1::D_TYPE_F32 && request.result_dtype() == v1::D_TYPE_UNSPECIFIED;
  return IsHalf(c.dtype) && (request.refuse_overflow() || we_chose_the_type);
}

absl::StatusOr<Work> PlanGemm(const v1::RunRequest& run, const OpContext& context) {
  const v1::GemmRequest& request = run.gemm();
  if (!request.has_a()) return Invalid("a: missing; expected an [M, K] tensor");
  WARPLINE_ASSIGN_OR_RETURN(Operand a, CheckOperand("a", request.a(), context.payloads));
  a.first_row = request.first_row();

  std::shared_ptr<const Weights> b;
  Operand sent;
  if (request.has_b()) {
    WARPLINE_ASSIGN_OR_RETURN(sent, CheckOperand("b", request.b(), context.payloads));
  } else if (request.has_weights()) {
    WARPLINE_ASSIGN_OR_RETURN(b, context.catalog.Use(request.weights()));
  } else {
    return Invalid("b: missing; send an [N, K] tensor in b, or name resident weights");
  }
  const Matrix& shape = request.has_b() ? static_cast<const Matrix&>(sent) : *b;
  WARPLINE_ASSIGN_OR_RETURN(const DType operand,
                            CheckProduct(a, request.has_b() ? "b" : "weights", shape));
  WARPLINE_ASSIGN_OR_RETURN(const Matrix c, CheckResult(request, a, operand, shape.rows));
  SharedRange into;
  if (request.has_into()) {
    WARPLINE_ASSIGN_OR_RETURN(into, context.payloads.Shared("into", request.into()));
    WARPLINE_RETURN_IF_ERROR(CheckSize("into", c, into.size));
  }
  WARPLINE_RETURN_IF_ERROR(context.admit(request.has_into() ? 0 : c.bytes()));

  Work work;
  if (request.has_b()) {
    WARPLINE_ASSIGN_OR_RETURN(
        b, context.catalog.Reserve(context.connection, {{operand, sent.rows, sent.columns}},
                                   Arena::End::kHigh));
    work.jobs = context.catalog.store().JobsToPlace(b->range());
    work.jobs.push_back(MakeWriteJob(std::move(sent), b));
  }
  const auto job = std::make_shared<GemmJob>(std::move(a), std::move(b), c, std::move(into),
                                             RefusesOverflow(request, c), context);
  work.jobs.push_back(job);
  work.finish = [job](const v1::Timing& timing) {
    Reply reply = job->TakeLast();
    *reply.message.mutable_gemm()->mutable_timing() = timing;
    return reply;
  };
  return work;
}

}  // namespace

Operation GemmOperation() {
  return {.name = "gemm",
          .kind = v1::RunRequest::kGemm,
          .plan = PlanGemm,
          .rpc = "Gemm",
          .self_check = CheckGemm,
          .models =
              {{.name = "gemm", .inputs = {"A", "B"}, .dtype = DType::kF16, .lists_options = false},
               {.name = "gemm", .inputs = {"A"}, .takes_weights = true, .lists_options = false}},
          .outputs = {{"C", "c"}}};
}

}  // namespace warpline::server
