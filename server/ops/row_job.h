#ifndef WARPLINE_SERVER_OPS_ROW_JOB_H_
#define WARPLINE_SERVER_OPS_ROW_JOB_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/sampling/options.h"
#include "server/ops/row_source.h"
#include "server/ops/stager.h"

namespace warpline::server {

// A checked request for the sampler's kernel.
struct RowRequest {
  RowSource source;
  kernels::SamplingOptions options;  // Views of the message.
  Operand bitmask;                   // The words of `options.allowed_bitmask`.
  bool skip_bad_rows = false;
};

// Rows with options, from the lanes' buffers through the sampler and back. Lanes write different
// rows; read the results once the job is done.
class RowJob : public Job {
 public:
  // Checks the options, admits the request, and makes its job.
  static absl::StatusOr<std::shared_ptr<RowJob>> Create(const RowRequest& request,
                                                        const OpContext& context);

  RowJob(const RowRequest& request, kernels::RowOptions options, Priority priority);

  std::vector<Command> Stage(Batch& batch, const Buffers& buffers) override;
  void Collect(Batch& batch, const Buffers& buffers) override;

  const kernels::RowResult& result(int64_t row) const { return results_[row]; }
  bool good(int64_t row) const { return results_[row].status == kernels::RowStatus::kOk; }

  // The row's likeliest tokens, and its kept set or its best ids. Each is empty for a bad row.
  absl::Span<const kernels::TokenLogprob> top(int64_t row) const {
    return Filled(row, 0, top_count_);
  }
  absl::Span<const kernels::TokenLogprob> list(int64_t row) const {
    return Filled(row, top_count_, list_places_);
  }

  // Fills the fields that every reply about rows has.
  template <typename Response>
  void Describe(const v1::Timing& timing, Response& response) const {
    *response.mutable_timing() = timing;
    if (source_.head != nullptr) response.set_weights(source_.head->id);
    ListBadRows(*response.mutable_bad_rows());
  }

 private:
  struct Layout;

  static RowJob& Of(const Piece& piece) { return static_cast<RowJob&>(*piece.job); }

  Layout LayOut(const Batch& batch) const;
  int64_t Gather(Batch& batch, const Layout& layout, std::byte* host, Stager& stager) const;
  bool WriteMask(int64_t row, uint32_t* out) const;
  absl::Status Keep(int64_t row, const kernels::RowResult& result, const kernels::TokenLogprob* top,
                    const kernels::TokenLogprob* list);
  absl::Span<const kernels::TokenLogprob> Filled(int64_t row, int32_t first, int32_t places) const;
  void ListBadRows(google::protobuf::RepeatedPtrField<v1::BadRow>& bad_rows) const;

  const RowSource source_;
  const kernels::RowOptions options_;
  const Operand bitmask_;
  const int64_t mask_words_;  // 0 without an allowed set.
  const bool skip_bad_rows_;
  const int32_t top_count_;
  const int32_t list_places_;
  std::vector<kernels::RowResult> results_;
  std::vector<kernels::TokenLogprob> entries_;  // For each row, its top places and then its list's.
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_ROW_JOB_H_
