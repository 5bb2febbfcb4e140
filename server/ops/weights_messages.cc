#include "server/ops/weights_messages.h"

#include <vector>

#include "tensor/status_macros.h"

namespace warpline::server {

absl::StatusOr<UploadShape> CheckHeader(const v1::TensorHeader& header) {
  WARPLINE_ASSIGN_OR_RETURN(const DType sent, CheckDType("header", header.dtype(), kFloatTypes));
  WARPLINE_ASSIGN_OR_RETURN(const Matrix matrix, CheckMatrix("header", sent, header.shape()));
  std::vector<DType> choices = {sent};
  if (sent == DType::kF32) choices = {DType::kF16, DType::kBF16};
  DType stored = choices.front();
  if (header.store_as() != v1::D_TYPE_UNSPECIFIED) {
    WARPLINE_ASSIGN_OR_RETURN(stored, CheckDType("header.store_as", header.store_as(), choices));
  }
  return UploadShape{matrix, {stored, matrix.rows, matrix.columns}};
}

void Describe(const StoredWeights& stored, v1::TensorInfo& info) {
  const Weights& weights = *stored.weights;
  info.set_id(weights.id);
  info.set_dtype(static_cast<v1::DType>(weights.dtype));
  info.add_shape(weights.rows);
  info.add_shape(weights.columns);
  for (const std::string& name : stored.names) info.add_names(name);
}

Reply DescribingReply(const StoredWeights& stored) {
  Reply reply;
  Describe(stored, *reply.message.mutable_put()->mutable_tensor());
  return reply;
}

}  // namespace warpline::server
