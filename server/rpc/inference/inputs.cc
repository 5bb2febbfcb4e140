#include "server/rpc/inference/inputs.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "server/base/errors.h"
#include "server/base/quote.h"
#include "server/rpc/inference/options.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using Infer = inference::ModelInferRequest;
using Inputs = std::map<std::string, Input>;

// Triton's own hints about scheduling and encoding. None of them could change a result.
constexpr std::string_view kHints[] = {
    "priority",    "sequence_id",      "sequence_start",     "sequence_end",
    "binary_data", "binary_data_size", "binary_data_output", "triton_enable_empty_final_response"};

bool IsHint(const std::string& name) { return std::ranges::count(kHints, name) > 0; }

std::string InputNames(const Model& model) {
  return absl::StrJoin(model.Inputs(), ", ",
                       [](std::string* out, const TensorSpec& spec) { *out += spec.name; });
}

absl::StatusOr<Inputs> CollectInputs(const Model& model, const Infer& infer,
                                     const Attachments& attachments) {
  const int raw = infer.raw_input_contents_size();
  if (raw != 0 && raw != infer.inputs_size()) {
    return Invalid("raw_input_contents: has ", raw, " entries for ", infer.inputs_size(),
                   " inputs");
  }
  Inputs inputs;
  for (int i = 0; i < infer.inputs_size(); ++i) {
    const InputTensor& tensor = infer.inputs(i);
    if (model.FieldFor(tensor.name()) == nullptr) {
      return Invalid("inputs: the model has no input ", Quote(tensor.name()), "; it has ",
                     InputNames(model));
    }
    WARPLINE_RETURN_IF_ERROR(CheckTensorParameters(tensor.name(), tensor.parameters()));
    if (raw > 0 && tensor.contents().ByteSizeLong() > 0) {
      return Invalid(tensor.name(), ": has both typed contents and raw_input_contents");
    }
    const Input input{&tensor,
                      raw > 0 ? attachments.Get(infer.raw_input_contents(i)) : RawContents(tensor)};
    if (!inputs.emplace(tensor.name(), input).second) return Invalid(tensor.name(), ": sent twice");
  }
  for (const char* required : model.view.inputs) {
    if (!inputs.contains(required)) return Invalid(required, ": missing");
  }
  if (inputs.contains("allowed_tokens") && inputs.contains("allowed_bitmask")) {
    return Invalid("allowed_bitmask: set it or allowed_tokens, not both");
  }
  return inputs;
}

// The operation checks the rest.
absl::Status SetTensor(const Input& input, Attachments& attachments, v1::Tensor& out) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16, DType::kI32}) {
    if (input.tensor->datatype() != DatatypeName(dtype)) continue;
    out.set_dtype(static_cast<v1::DType>(dtype));
    *out.mutable_shape() = input.tensor->shape();
    out.set_data(attachments.Add(input.data));
    return absl::OkStatus();
  }
  return Invalid(input.name(), ": datatype is ", Quote(input.tensor->datatype()),
                 "; expected FP32, FP16 or BF16");
}

absl::Status SetInput(const Field& field, const Input& input, const Inputs& inputs,
                      Attachments& attachments, Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (IsTensor(field)) {
    auto& tensor = static_cast<v1::Tensor&>(*reflection.MutableMessage(&message, &field));
    return field.name() == "allowed_tokens" ? SetMask(input, attachments, tensor)
                                            : SetTensor(input, attachments, tensor);
  }
  if (field.message_type() != v1::LogitBias::descriptor()) {
    return SetFromInput(field, input, message);
  }
  if (reflection.FieldSize(message, &field) > 0) return absl::OkStatus();  // By the other input.
  const auto find = [&inputs](const char* name) {
    return inputs.contains(name) ? &inputs.at(name) : nullptr;
  };
  return SetBias(field, find("logit_bias_tokens"), find("logit_bias_values"), message);
}

// The operation sees a mask as whole words, so it cannot check the number of bools.
absl::Status CheckBoolMask(const Model& model, const Inputs& inputs) {
  const auto mask = inputs.find("allowed_tokens");
  if (mask == inputs.end() || mask->second.tensor->datatype() != "BOOL") return absl::OkStatus();
  const auto& rows = inputs.at(model.view.inputs.front()).tensor->shape();
  if (rows.size() != 2) return absl::OkStatus();  // The operation refuses that.
  const int64_t vocabulary = model.shape ? model.shape->rows : rows[1];
  const int64_t bools = *mask->second.tensor->shape().rbegin();
  if (bools == vocabulary) return absl::OkStatus();
  return Invalid("allowed_tokens: has ", bools, " bools a row; expected ", vocabulary,
                 ", one for each token",
                 bools > vocabulary ? ""
                                    : ". Heads are often padded beyond their tokenizer's tokens: "
                                      "extend the mask with false to cover that padding, or use "
                                      "allowed_ids");
}

absl::Status SetTimeout(const inference::InferParameter& parameter, v1::RunRequest& run) {
  WARPLINE_ASSIGN_OR_RETURN(const Number microseconds,
                            ReadNumber("timeout", parameter, Wanted::kIntegers));
  if (microseconds < 0) return Invalid("timeout: is negative; expected microseconds");
  if (microseconds > 0) run.set_timeout_us(static_cast<uint64_t>(microseconds));
  return absl::OkStatus();
}

absl::Status SetParameter(const Model& model, const std::string& name,
                          const inference::InferParameter& parameter, const Inputs& inputs,
                          Message& message) {
  const Field* field = model.FieldFor(name);
  if (field == nullptr) {
    return Invalid("parameters: the model has no parameter ", Quote(name), "; its inputs are ",
                   InputNames(model));
  }
  if (field->message_type() != nullptr) {
    return Invalid(name, ": takes a tensor, so send it as an input, not a parameter");
  }
  if (inputs.contains(name)) return Invalid(name, ": sent both as an input and as a parameter");
  return SetFromParameter(*field, parameter, message);
}

}  // namespace

absl::Status CheckTensorParameters(const std::string& tensor, const Parameters& parameters) {
  for (const auto& [name, value] : parameters) {
    if (name.starts_with("shared_memory")) {
      return Invalid(tensor, ": shared memory is not supported; the data travels in the messages");
    }
    if (!IsHint(name)) return Invalid(tensor, ": the parameter ", Quote(name), " is not supported");
  }
  return absl::OkStatus();
}

absl::Status TranslateInputs(const Model& model, const Infer& infer, Request& request) {
  Message& message = *v1::RunRequest::GetReflection()->MutableMessage(
      &request.message, &RequestField(model.operation));
  if (model.view.takes_weights) {
    message.GetReflection()->SetString(
        &message, message.GetDescriptor()->FindFieldByName("weights"), model.weights);
  }
  WARPLINE_ASSIGN_OR_RETURN(const Inputs inputs, CollectInputs(model, infer, request.attachments));
  for (const auto& [name, input] : inputs) {
    WARPLINE_RETURN_IF_ERROR(
        SetInput(*model.FieldFor(name), input, inputs, request.attachments, message));
  }
  WARPLINE_RETURN_IF_ERROR(CheckBoolMask(model, inputs));
  for (const auto& [name, parameter] : infer.parameters()) {
    if (IsHint(name)) continue;
    WARPLINE_RETURN_IF_ERROR(name == "timeout"
                                 ? SetTimeout(parameter, request.message)
                                 : SetParameter(model, name, parameter, inputs, message));
  }
  return absl::OkStatus();
}

}  // namespace warpline::server
