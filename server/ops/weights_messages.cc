#include "server/ops/weights_messages.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tensor/file/convert.h"
#include "tensor/status_macros.h"

namespace warpline::server {

namespace {

absl::Status CheckPositive(const char* field, float value) {
  if (value > 0 && std::isfinite(value)) return absl::OkStatus();
  return Invalid(field, ": ", value, " is out of range; expected a finite value above 0");
}

// Returns it in f32. It may not be in shared memory, since the server's copy is admitted by the
// size of the message.
absl::StatusOr<absl::Cord> CheckBias(v1::Tensor tensor, const Attachments& attachments,
                                     int64_t count) {
  if (tensor.shape_size() == 1) tensor.add_shape(1);
  WARPLINE_ASSIGN_OR_RETURN(const Operand bias,
                            CheckOperand("bias", tensor, Payloads(attachments)));
  if (bias.rows * bias.columns != count || std::min(bias.rows, bias.columns) > 1) {
    return Invalid("bias: has ", bias.rows * bias.columns, " values; expected a vector of ", count,
                   ", one for each row of the weights");
  }
  std::vector<float> values(count);
  std::vector<std::byte> sent(bias.bytes());
  bias.data.CopyTo(0, bias.bytes(), sent.data());
  ConvertFloats(bias.dtype, sent.data(), count, DType::kF32, values.data());
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad != values.end()) {
    return Invalid("bias: the value at index ", bad - values.begin(),
                   " is not finite. To ban a token, use logit_bias or the allowed set");
  }
  return absl::Cord({reinterpret_cast<const char*>(values.data()), count * sizeof(float)});
}

}  // namespace

absl::StatusOr<UploadHeader> CheckHeader(const v1::TensorHeader& header,
                                         const Attachments& attachments) {
  WARPLINE_ASSIGN_OR_RETURN(const DType sent, CheckDType("header", header.dtype(), kFloatTypes));
  WARPLINE_ASSIGN_OR_RETURN(const Matrix matrix, CheckMatrix("header", sent, header.shape()));
  std::vector<DType> choices = {sent};
  if (sent == DType::kF32) choices = {DType::kF16, DType::kBF16};
  DType stored = choices.front();
  if (header.store_as() != v1::D_TYPE_UNSPECIFIED) {
    WARPLINE_ASSIGN_OR_RETURN(stored, CheckDType("header.store_as", header.store_as(), choices));
  }
  UploadHeader checked{matrix, {{stored, matrix.rows, matrix.columns}, header.has_bias()}};
  if (header.has_bias()) {
    WARPLINE_ASSIGN_OR_RETURN(checked.bias, CheckBias(header.bias(), attachments, matrix.rows));
  }
  if (header.has_scale()) {
    WARPLINE_RETURN_IF_ERROR(CheckPositive("scale", header.scale()));
    checked.stored.scale = header.scale();
  }
  if (header.has_soft_cap()) {
    WARPLINE_RETURN_IF_ERROR(CheckPositive("soft_cap", header.soft_cap()));
    checked.stored.soft_cap = header.soft_cap();
  }
  return checked;
}

void Describe(const StoredWeights& stored, v1::TensorInfo& info) {
  const Weights& weights = *stored.weights;
  info.set_id(weights.id);
  info.set_dtype(static_cast<v1::DType>(weights.dtype));
  info.add_shape(weights.rows);
  info.add_shape(weights.columns);
  for (const std::string& name : stored.names) info.add_names(name);
  info.set_has_bias(weights.has_bias);
  if (weights.scale != 1) info.set_scale(weights.scale);
  if (weights.soft_cap != 0) info.set_soft_cap(weights.soft_cap);
  info.set_preloaded(stored.preloaded);
}

Reply DescribingReply(const StoredWeights& stored) {
  Reply reply;
  Describe(stored, *reply.message.mutable_put()->mutable_tensor());
  return reply;
}

}  // namespace warpline::server
