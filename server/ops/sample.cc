#include "server/ops/sample.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "server/ops/operand.h"
#include "server/ops/sample_options.h"
#include "server/store/catalog.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using kernels::InputKind;
using kernels::RowParams;
using kernels::RowResult;
using kernels::RowStatus;
using kernels::TokenEdit;
using kernels::TokenLogprob;

// Generous sizes of a row's part of the reply, as structs and as protobuf objects together.
constexpr int64_t kReplyRowBytes = 192;
constexpr int64_t kReplyLogprobBytes = 32;

// Probabilities or logits, or hidden states and the head that makes logits of them.
struct Source {
  InputKind kind = InputKind::kLogits;
  Operand input;
  std::shared_ptr<const Weights> head;

  int64_t vocabulary() const { return head ? head->rows : input.columns; }
  DType staged_dtype() const { return head ? head->dtype : input.dtype; }
  int64_t staged_row_bytes() const { return input.columns * ElementBytes(staged_dtype()); }
  int64_t logits_row_bytes() const { return head ? AlignUp(head->rows * sizeof(float)) : 0; }
};

const char* Reason(RowStatus status, InputKind kind) {
  if (status == RowStatus::kNan) return "has a NaN";
  if (status == RowStatus::kInfinite) return "has an infinite value";
  if (status == RowStatus::kNegative) return "has a negative probability";
  return kind == InputKind::kProbs ? "has no mass: every probability is zero"
                                   : "has no mass: every allowed logit is -inf";
}

class SampleJob : public Job {
 public:
  SampleJob(Source source, SampleOptions options, const v1::SampleRequest& request)
      : Job({"sample",
             source.head.get(),
             {static_cast<int64_t>(source.kind), static_cast<int64_t>(source.staged_dtype()),
              source.input.columns}},
            source.input.rows, CostPerRow(source, options),
            StartsCall(source.input, source.head.get())),
        source_(std::move(source)),
        options_(std::move(options)),
        skip_bad_rows_(request.skip_bad_rows()),
        logprobs_(request.has_logprobs()),
        top_count_(request.logprobs()),
        results_(rows()),
        top_(rows() * top_count_) {}

  std::vector<Command> Stage(Batch& batch, const Buffers& buffers) override {
    const Layout layout = LayOut(batch);
    const int64_t input_bytes = Gather(batch, layout, buffers.input.host);
    std::byte* const device = buffers.input.device;
    kernels::SampleArgs args{
        .kind = source_.kind,
        .dtype = source_.input.dtype,
        .input = device,
        .rows = batch.rows,
        .vocabulary = static_cast<int32_t>(source_.vocabulary()),
        .row_stride = source_.vocabulary(),
        .params = reinterpret_cast<const RowParams*>(device + layout.params),
        .host_params = reinterpret_cast<const RowParams*>(buffers.input.host + layout.params),
        .edits = reinterpret_cast<const TokenEdit*>(device + layout.edits),
        .masks = reinterpret_cast<const uint32_t*>(device + layout.masks),
        // A few bytes a row: the kernel writes them to the host sooner than a copy could start.
        .results = reinterpret_cast<RowResult*>(buffers.output.host),
        .top = reinterpret_cast<TokenLogprob*>(buffers.output.host + layout.top),
        .top_stride = layout.top_stride};
    std::vector<Command> commands = {Copy{buffers.input.host, device, input_bytes}};
    if (source_.head != nullptr) {
      const kernels::GemmArgs head = HeadArgs(batch, buffers);
      commands.emplace_back(head);
      args.dtype = head.result;
      args.input = head.c;
      args.row_stride = head.c_stride;
    }
    commands.emplace_back(args);
    return commands;
  }

  void Collect(Batch& batch, const Buffers& buffers) override {
    const Layout layout = LayOut(batch);
    const auto* results = reinterpret_cast<const RowResult*>(buffers.output.host);
    const auto* top = reinterpret_cast<const TokenLogprob*>(buffers.output.host + layout.top);
    for (Piece& piece : batch.pieces) {
      for (int64_t i = 0; i < piece.rows && piece.status.ok(); ++i) {
        const int64_t at = piece.launch_row + i;
        piece.status = Of(piece).Keep(piece.first + i, results[at], top + at * layout.top_stride);
      }
    }
  }

  Reply BuildReply() const {
    Reply reply;
    v1::SampleResponse& response = *reply.message.mutable_sample();
    if (options_.seed()) response.set_seed(*options_.seed());
    for (int64_t row = 0; row < rows(); ++row) {
      const RowResult& result = results_[row];
      const bool good = result.status == RowStatus::kOk;
      response.add_tokens(result.token);
      if (logprobs_) response.add_logprobs(good ? result.logprob : NAN);
      if (top_count_ > 0) AddTop(row, good ? top_count_ : 0, *response.add_top_logprobs());
      if (good) continue;
      v1::BadRow& bad = *response.add_bad_rows();
      bad.set_row(source_.input.first_row + row);
      bad.set_reason(Reason(result.status, source_.kind));
    }
    return reply;
  }

 private:
  // Offsets into the input buffer, which starts with the rows, and into the output buffer, which
  // starts with their results.
  struct Layout {
    int64_t params = 0;
    int64_t masks = 0;
    int64_t edits = 0;
    int64_t top = 0;
    int32_t top_stride = 0;
  };

  static SampleJob& Of(const Piece& piece) { return static_cast<SampleJob&>(*piece.job); }

  static RowCost CostPerRow(const Source& source, const SampleOptions& options) {
    return {.input = static_cast<int64_t>(source.staged_row_bytes() + sizeof(RowParams) +
                                          options.mask_words() * sizeof(uint32_t) +
                                          options.max_edits() * sizeof(TokenEdit)),
            // Any other job in the launch may widen every row's list to the most.
            .output = sizeof(RowResult) + kernels::kMaxTopLogprobs * sizeof(TokenLogprob),
            .scratch = source.logits_row_bytes(),
            .work = source.head ? source.head->rows * source.head->columns : 0};
  }

  Layout LayOut(const Batch& batch) const {
    Layout layout;
    int64_t mask_words = 0;
    for (const Piece& piece : batch.pieces) {
      mask_words += piece.rows * Of(piece).options_.mask_words();
      layout.top_stride = std::max(layout.top_stride, Of(piece).top_count_);
    }
    layout.params = AlignUp(batch.rows * source_.staged_row_bytes());
    layout.masks = AlignUp(layout.params + batch.rows * sizeof(RowParams));
    layout.edits = AlignUp(layout.masks + mask_words * sizeof(uint32_t));
    layout.top = AlignUp(batch.rows * sizeof(RowResult));
    return layout;
  }

  // Returns the bytes used.
  int64_t Gather(Batch& batch, const Layout& layout, std::byte* host) const {
    auto* params = reinterpret_cast<RowParams*>(host + layout.params);
    auto* const masks = reinterpret_cast<uint32_t*>(host + layout.masks);
    auto* const edits = reinterpret_cast<TokenEdit*>(host + layout.edits);
    int32_t mask_words = 0;
    int32_t edit_count = 0;
    for (Piece& piece : batch.pieces) {
      const SampleOptions& options = Of(piece).options_;
      piece.status =
          Of(piece).source_.input.CopyRows(piece.first, piece.rows, source_.staged_dtype(),
                                           host + piece.launch_row * source_.staged_row_bytes());
      for (int64_t row = piece.first; row < piece.first + piece.rows; ++row, ++params) {
        *params = options.params(row);
        params->first_edit = edit_count;
        params->edit_count = options.WriteEdits(row, edits + edit_count);
        edit_count += params->edit_count;
        if (options.mask_words() == 0) continue;
        params->first_mask_word = mask_words;
        options.WriteMask(row, masks + mask_words);
        mask_words += options.mask_words();
      }
    }
    return layout.edits + edit_count * sizeof(TokenEdit);
  }

  kernels::GemmArgs HeadArgs(const Batch& batch, const Buffers& buffers) const {
    const Weights& head = *source_.head;
    return {.operand = head.dtype,
            .result = DType::kF32,
            .a = buffers.input.device,
            .b = head.data[batch.device],
            .c = buffers.scratch,
            .m = batch.rows,
            .n = head.rows,
            .k = head.columns,
            .c_stride = source_.logits_row_bytes() / ElementBytes(DType::kF32),
            .row_capacity = std::min(Buffers::kInputBytes / std::max<int64_t>(head.row_bytes(), 1),
                                     Buffers::kScratchBytes / source_.logits_row_bytes())};
  }

  absl::Status Keep(int64_t row, const RowResult& result, const TokenLogprob* top) {
    results_[row] = result;
    if (result.status == RowStatus::kOk) {
      std::copy_n(top, top_count_, top_.begin() + row * top_count_);
    } else if (!skip_bad_rows_) {
      return Invalid(source_.input.field, ": row ", source_.input.first_row + row,
                     source_.head ? ", multiplied by the weights, " : " ",
                     Reason(result.status, source_.kind),
                     result.status == RowStatus::kNegative ? " (are these logits?)" : "",
                     "; skip_bad_rows serves the other rows");
    }
    return absl::OkStatus();
  }

  void AddTop(int64_t row, int32_t count, v1::TopLogprobs& list) const {
    for (const TokenLogprob& entry : absl::MakeSpan(top_).subspan(row * top_count_, count)) {
      if (entry.token < 0) break;
      list.add_tokens(entry.token);
      list.add_logprobs(entry.logprob);
    }
  }

  const Source source_;
  const SampleOptions options_;
  const bool skip_bad_rows_;
  const bool logprobs_;
  const int32_t top_count_;
  // Lanes write different rows.
  std::vector<RowResult> results_;
  std::vector<TokenLogprob> top_;
};

absl::StatusOr<Source> CheckSource(const v1::SampleRequest& request, const OpContext& context) {
  Source source;
  const Attachments& attachments = context.attachments;
  if (request.has_probs()) {
    source.kind = InputKind::kProbs;
    WARPLINE_ASSIGN_OR_RETURN(source.input, CheckOperand("probs", request.probs(), attachments));
  } else if (request.has_logits()) {
    WARPLINE_ASSIGN_OR_RETURN(source.input, CheckOperand("logits", request.logits(), attachments));
  } else if (request.has_hidden()) {
    WARPLINE_ASSIGN_OR_RETURN(source.input, CheckOperand("hidden", request.hidden(), attachments));
    if (request.weights().empty()) {
      return Invalid("weights: missing; hidden needs the id or name of resident [V, K] weights");
    }
    WARPLINE_ASSIGN_OR_RETURN(source.head, context.catalog.Find(request.weights()));
    WARPLINE_RETURN_IF_ERROR(CheckProduct(source.input, "weights", *source.head).status());
  } else {
    return Invalid("input: missing; set probs, logits or hidden");
  }
  if (!request.has_hidden() && !request.weights().empty()) {
    return Invalid("weights: applies to hidden, but the input is ", source.input.field);
  }
  if (source.vocabulary() == 0) {
    return Invalid(source.head ? "weights" : source.input.field,
                   ": the vocabulary is empty; expected 1 to ", kernels::kMaxVocabulary, " tokens");
  }
  source.input.first_row = request.first_row();
  return source;
}

}  // namespace

absl::StatusOr<Work> Sample(const v1::SampleRequest& request, const OpContext& context) {
  static_assert(kMaxDimension <= kernels::kMaxVocabulary);
  WARPLINE_ASSIGN_OR_RETURN(Source source, CheckSource(request, context));
  const int64_t rows = source.input.rows;
  WARPLINE_ASSIGN_OR_RETURN(
      const int64_t option_bytes,
      SampleOptions::Check(request, context.attachments, rows, source.vocabulary()));
  WARPLINE_RETURN_IF_ERROR(context.admit(
      option_bytes + rows * (kReplyRowBytes + request.logprobs() * kReplyLogprobBytes)));
  SampleOptions options(request, context.attachments, rows, source.vocabulary());
  const auto job = std::make_shared<SampleJob>(std::move(source), std::move(options), request);
  return Work{{job}, [job] { return job->BuildReply(); }};
}

}  // namespace warpline::server
