// The rows that sampling and its kin work on, and the stage that turns hidden states into logits.
#ifndef WARPLINE_SERVER_OPS_ROW_SOURCE_H_
#define WARPLINE_SERVER_OPS_ROW_SOURCE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "kernels/sampling/options.h"
#include "server/ops/operand.h"
#include "server/ops/operation.h"

namespace warpline::server {

// Probabilities or logits, or hidden states and the head that makes logits of them.
struct RowSource {
  kernels::InputKind kind = kernels::InputKind::kLogits;
  Operand input;
  std::shared_ptr<const Weights> head;  // Null unless the input is hidden states.
  Screens* screens = nullptr;           // Likewise.

  kernels::RowsShape shape() const { return {kind, input.rows, head ? head->rows : input.columns}; }

  // The rows as a lane's input buffer holds them.
  DType staged_dtype() const { return head ? head->dtype : input.dtype; }
  int64_t staged_row_bytes() const { return input.columns * ElementBytes(staged_dtype()); }

  // Rows with the same key can share a launch, whatever is asked of them.
  BatchKey Key() const;
  // Of the rows alone.
  RowCost CostPerRow() const;

  // For a batch whose staged rows start the input buffer, and `args` with its options. Adds
  // the kernels that make logits of the rows and sample them to `commands`. `reports` is room for
  // one a row in the host's output buffer.
  void AddKernels(const Batch& batch, const Buffers& buffers, kernels::ScreenReport* reports,
                  kernels::SampleArgs args, std::vector<Command>& commands) const;
  // Once those commands have run.
  void FinishKernels(const Batch& batch, const kernels::ScreenReport* reports) const;

  // Such as "has a NaN".
  const char* Reason(kernels::RowStatus status) const;
  // The error for a request that does not skip bad rows.
  absl::Status BadRowError(int64_t row, kernels::RowStatus status) const;
};

// The fields of a request that give its rows. At most one of the tensors is set.
struct RowFields {
  const v1::Tensor* probs = nullptr;
  const v1::Tensor* logits = nullptr;
  const v1::Tensor* hidden = nullptr;
  const std::string& weights;
  uint64_t first_row = 0;
};

absl::StatusOr<RowSource> CheckRows(const RowFields& fields, const OpContext& context);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_ROW_SOURCE_H_
