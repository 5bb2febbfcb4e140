#include "server/ops/row_source.h"

#include "server/ops/product.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using kernels::InputKind;
using kernels::RowStatus;

// In the first report of a launch that takes the dense path from the start.
constexpr int32_t kNotScreened = -1;

}  // namespace

BatchKey RowSource::Key() const {
  return {"rows",
          head.get(),
          {static_cast<int64_t>(kind), static_cast<int64_t>(staged_dtype()), input.columns}};
}

RowCost RowSource::CostPerRow() const {
  if (head == nullptr) return {.input = staged_row_bytes()};
  return {.input = staged_row_bytes(),
          .scratch = SumsRowBytes(*head),
          .work = head->rows * head->columns};
}

void RowSource::AddKernels(const Batch& batch, const Buffers& buffers,
                           kernels::ScreenReport* reports, kernels::SampleArgs args,
                           std::vector<Command>& commands) const {
  reports->candidates = kNotScreened;
  args.kind = kind;
  args.rows = batch.rows;
  args.vocabulary = static_cast<int32_t>(shape().vocabulary);
  if (head == nullptr) {
    args.dtype = input.dtype;
    args.input = buffers.input.device;
    args.row_stride = args.vocabulary;
    commands.emplace_back(args);
    return;
  }
  const kernels::GemmArgs sums = SumsInScratch(*head, batch, buffers);
  args.dtype = sums.result;
  args.input = sums.c;
  args.row_stride = sums.c_stride;
  args.head = head->transform(batch.device);
  if (const auto screen = screens->Choose(head, batch.device,
                                          {args.host_params, static_cast<size_t>(batch.rows)})) {
    commands.emplace_back(kernels::ScreenArgs{*screen, sums.a, args, reports});
  } else {
    commands.emplace_back(sums);
    commands.emplace_back(args);
  }
}

void RowSource::FinishKernels(const Batch& batch, const kernels::ScreenReport* reports) const {
  if (reports->candidates == kNotScreened) return;
  screens->Learn(*head, {reports, static_cast<size_t>(batch.rows)});
}

const char* RowSource::Reason(RowStatus status) const {
  if (status == RowStatus::kNan) return "has a NaN";
  if (status == RowStatus::kInfinite) return "has an infinite value";
  if (status == RowStatus::kNegative) return "has a negative probability";
  return kind == InputKind::kProbs ? "has no mass: every probability is zero"
                                   : "has no mass: every allowed logit is -inf";
}

absl::Status RowSource::BadRowError(int64_t row, RowStatus status) const {
  return Invalid(input.field, ": row ", input.first_row + row,
                 head ? ", multiplied by the weights, " : " ", Reason(status),
                 status == RowStatus::kNegative ? " (are these logits?)" : "",
                 "; skip_bad_rows serves the other rows");
}

absl::StatusOr<RowSource> CheckRows(const RowFields& fields, const OpContext& context) {
  static_assert(kMaxDimension <= kernels::kMaxVocabulary);
  RowSource source;
  const Payloads& payloads = context.payloads;
  if (fields.probs != nullptr) {
    source.kind = InputKind::kProbs;
    WARPLINE_ASSIGN_OR_RETURN(source.input, CheckOperand("probs", *fields.probs, payloads));
  } else if (fields.logits != nullptr) {
    WARPLINE_ASSIGN_OR_RETURN(source.input, CheckOperand("logits", *fields.logits, payloads));
  } else if (fields.hidden != nullptr) {
    WARPLINE_ASSIGN_OR_RETURN(source.input, CheckOperand("hidden", *fields.hidden, payloads));
    if (fields.weights.empty()) {
      return Invalid("weights: missing; hidden needs the id or name of resident [V, K] weights");
    }
    WARPLINE_ASSIGN_OR_RETURN(source.head, context.catalog.Use(fields.weights));
    source.screens = &context.screens;
    WARPLINE_RETURN_IF_ERROR(CheckProduct(source.input, "weights", *source.head).status());
  } else {
    return Invalid("input: missing; set probs, logits or hidden");
  }
  if (fields.hidden == nullptr && !fields.weights.empty()) {
    return Invalid("weights: applies to hidden, but the input is ", source.input.field);
  }
  if (source.shape().vocabulary == 0) {
    return Invalid(source.head ? "weights" : source.input.field,
                   ": the vocabulary is empty; expected 1 to ", kernels::kMaxVocabulary, " tokens");
  }
  source.input.first_row = fields.first_row;
  return source;
}

}  // namespace warpline::server
