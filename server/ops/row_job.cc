#include "server/ops/row_job.h"

#include <algorithm>
#include <utility>

#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using kernels::RowParams;
using kernels::RowResult;
using kernels::RowStatus;
using kernels::ScreenReport;
using kernels::TokenEdit;
using kernels::TokenLogprob;

// Generous sizes of a row's part of the reply, as structs and as protobuf objects together.
constexpr int64_t kReplyRowBytes = 192;
constexpr int64_t kReplyEntryBytes = 32;
// After this many bad rows, a reply leaves out a reason that repeats the one before.
constexpr int kReasonsInFull = 10000;

int64_t MaskWords(const RowRequest& request) {
  const bool restricted = request.options.allowed_bitmask || !request.options.allowed_ids.empty();
  return restricted ? request.source.shape().mask_words() : 0;
}

RowCost CostPerRow(const RowRequest& request, const kernels::RowOptions& options) {
  RowCost cost = request.source.CostPerRow();
  cost.input += sizeof(RowParams) + MaskWords(request) * sizeof(uint32_t) +
                options.max_edits() * sizeof(TokenEdit);
  // Any other job in the launch may widen every row's top places to the most.
  cost.output = sizeof(RowResult) + sizeof(ScreenReport) +
                (kernels::kMaxTopLogprobs + request.options.list_places()) * sizeof(TokenLogprob);
  return cost;
}

}  // namespace

// Offsets into the input buffer, which starts with the rows, and into the output buffer, which
// starts with their results.
struct RowJob::Layout {
  int64_t params = 0;
  int64_t masks = 0;
  int64_t edits = 0;
  int64_t reports = 0;
  int64_t top = 0;
  int64_t lists = 0;
  int32_t top_stride = 0;
};

absl::StatusOr<std::shared_ptr<RowJob>> RowJob::Create(const RowRequest& request,
                                                       const OpContext& context) {
  const kernels::RowsShape shape = request.source.shape();
  WARPLINE_ASSIGN_OR_RETURN(const int64_t option_bytes,
                            kernels::CheckOptions(request.options, shape));
  const int64_t entries = request.options.logprobs.value_or(0) + request.options.list_places();
  WARPLINE_RETURN_IF_ERROR(
      context.admit(option_bytes + shape.rows * (kReplyRowBytes + entries * kReplyEntryBytes)));
  return std::make_shared<RowJob>(
      request, kernels::RowOptions(request.options, shape),
      context.PriorityOf(request.options.first_row, request.source.head.get()));
}

RowJob::RowJob(const RowRequest& request, kernels::RowOptions options, Priority priority)
    : Job(request.source.Key(), request.source.input.rows, CostPerRow(request, options), priority),
      source_(request.source),
      options_(std::move(options)),
      bitmask_(request.bitmask),
      mask_words_(MaskWords(request)),
      skip_bad_rows_(request.skip_bad_rows),
      top_count_(request.options.logprobs.value_or(0)),
      list_places_(request.options.list_places()),
      results_(rows()),
      entries_(rows() * (top_count_ + list_places_)) {}

std::vector<Command> RowJob::Stage(Batch& batch, const Buffers& buffers) {
  const Layout layout = LayOut(batch);
  const auto& [host, device] = buffers.input;
  Stager stager(buffers.input);
  std::vector<Command> commands;
  stager.AddUploads(Gather(batch, layout, host, stager), commands);
  kernels::SampleArgs args;
  args.params = reinterpret_cast<const RowParams*>(device + layout.params);
  args.host_params = reinterpret_cast<const RowParams*>(host + layout.params);
  args.edits = reinterpret_cast<const TokenEdit*>(device + layout.edits);
  args.masks = reinterpret_cast<const uint32_t*>(device + layout.masks);
  // A few bytes a row: the kernel writes them to the host sooner than a copy could start.
  args.results = reinterpret_cast<RowResult*>(buffers.output.host);
  args.top = reinterpret_cast<TokenLogprob*>(buffers.output.host + layout.top);
  args.top_stride = layout.top_stride;
  args.lists = reinterpret_cast<TokenLogprob*>(buffers.output.host + layout.lists);
  auto* reports = reinterpret_cast<ScreenReport*>(buffers.output.host + layout.reports);
  source_.AddKernels(batch, buffers, reports, args, commands);
  return commands;
}

void RowJob::Collect(Batch& batch, const Buffers& buffers) {
  const Layout layout = LayOut(batch);
  source_.FinishKernels(
      batch, reinterpret_cast<const ScreenReport*>(buffers.output.host + layout.reports));
  const auto* results = reinterpret_cast<const RowResult*>(buffers.output.host);
  const auto* top = reinterpret_cast<const TokenLogprob*>(buffers.output.host + layout.top);
  const auto* lists = reinterpret_cast<const TokenLogprob*>(buffers.output.host + layout.lists);
  for (Piece& piece : batch.pieces) {
    RowJob& job = Of(piece);
    for (int64_t i = 0; i < piece.rows && piece.status.ok(); ++i) {
      const int64_t at = piece.launch_row + i;
      piece.status = job.Keep(piece.first + i, results[at], top + at * layout.top_stride,
                              lists + i * job.list_places_);
    }
    lists += piece.rows * job.list_places_;
  }
}

absl::Span<const TokenLogprob> RowJob::Filled(int64_t row, int32_t first, int32_t places) const {
  if (!good(row)) return {};
  const TokenLogprob* start = entries_.data() + row * (top_count_ + list_places_) + first;
  return absl::MakeConstSpan(start,
                             std::ranges::find(start, start + places, -1, &TokenLogprob::token));
}

RowJob::Layout RowJob::LayOut(const Batch& batch) const {
  Layout layout;
  int64_t mask_words = 0;
  for (const Piece& piece : batch.pieces) {
    mask_words += piece.rows * Of(piece).mask_words_;
    layout.top_stride = std::max(layout.top_stride, Of(piece).top_count_);
  }
  layout.params = AlignUp(batch.rows * source_.staged_row_bytes());
  layout.masks = AlignUp(layout.params + batch.rows * sizeof(RowParams));
  layout.edits = AlignUp(layout.masks + mask_words * sizeof(uint32_t));
  layout.reports = AlignUp(batch.rows * sizeof(RowResult));
  layout.top = AlignUp(layout.reports + batch.rows * sizeof(ScreenReport));
  layout.lists = AlignUp(layout.top + batch.rows * layout.top_stride * sizeof(TokenLogprob));
  return layout;
}

// Returns the bytes used.
int64_t RowJob::Gather(Batch& batch, const Layout& layout, std::byte* host, Stager& stager) const {
  auto* params = reinterpret_cast<RowParams*>(host + layout.params);
  auto* const masks = reinterpret_cast<uint32_t*>(host + layout.masks);
  auto* const edits = reinterpret_cast<TokenEdit*>(host + layout.edits);
  int32_t mask_words = 0;
  int32_t edit_count = 0;
  int32_t listed = 0;
  for (Piece& piece : batch.pieces) {
    const RowJob& job = Of(piece);
    piece.status =
        stager.AddRows(job.source_.input, piece.first, piece.rows, source_.staged_dtype(),
                       piece.launch_row * source_.staged_row_bytes());
    for (int64_t row = piece.first; row < piece.first + piece.rows; ++row, ++params) {
      *params = job.options_.params(row);
      params->first_listed = std::exchange(listed, listed + job.list_places_);
      params->first_edit = edit_count;
      params->edit_count = job.options_.WriteEdits(row, edits + edit_count);
      edit_count += params->edit_count;
      if (!job.WriteMask(row, masks + mask_words)) continue;
      params->first_mask_word = mask_words;
      mask_words += job.mask_words_;
    }
  }
  return layout.edits + edit_count * sizeof(TokenEdit);
}

// Returns false if the row has none.
bool RowJob::WriteMask(int64_t row, uint32_t* out) const {
  if (bitmask_.data.size() == 0) return options_.WriteAllowed(row, out);
  const int64_t start = bitmask_.rows == 1 ? 0 : row * bitmask_.row_bytes();
  bitmask_.data.CopyTo(start, mask_words_ * sizeof(uint32_t), out);
  return true;
}

absl::Status RowJob::Keep(int64_t row, const RowResult& result, const TokenLogprob* top,
                          const TokenLogprob* list) {
  results_[row] = result;
  if (result.status == RowStatus::kOk) {
    const auto start = entries_.begin() + row * (top_count_ + list_places_);
    std::copy_n(list, list_places_, std::copy_n(top, top_count_, start));
    return absl::OkStatus();
  }
  return skip_bad_rows_ ? absl::OkStatus() : source_.BadRowError(row, result.status);
}

void RowJob::ListBadRows(google::protobuf::RepeatedPtrField<v1::BadRow>& bad_rows) const {
  RowStatus last = RowStatus::kOk;
  for (int64_t row = 0; row < rows(); ++row) {
    const RowStatus status = results_[row].status;
    if (status == RowStatus::kOk) continue;
    v1::BadRow& bad = *bad_rows.Add();
    bad.set_row(source_.input.first_row + row);
    if (std::exchange(last, status) != status || bad_rows.size() <= kReasonsInFull) {
      bad.set_reason(source_.Reason(status));
    }
  }
}

}  // namespace warpline::server
