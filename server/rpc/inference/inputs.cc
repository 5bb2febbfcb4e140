#include "server/rpc/inference/inputs.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "server/base/quote.h"
#include "server/ops/operand.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using google::protobuf::FieldDescriptor;
using InputTensor = inference::ModelInferRequest::InferInputTensor;

struct Input {
  const InputTensor* tensor = nullptr;
  absl::Cord data;
};
using Inputs = std::map<std::string, Input>;

// Holds every value of every datatype exactly.
using Number = long double;

template <typename T>
absl::Cord AsBytes(const google::protobuf::RepeatedField<T>& values) {
  return absl::Cord({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
}

absl::Cord TypedBytes(const InputTensor& tensor) {
  const std::string& type = tensor.datatype();
  const inference::InferTensorContents& contents = tensor.contents();
  if (type == "FP32") return AsBytes(contents.fp32_contents());
  if (type == "FP64") return AsBytes(contents.fp64_contents());
  if (type == "INT32") return AsBytes(contents.int_contents());
  if (type == "INT64") return AsBytes(contents.int64_contents());
  if (type == "UINT32") return AsBytes(contents.uint_contents());
  if (type == "UINT64") return AsBytes(contents.uint64_contents());
  return type == "BOOL" ? AsBytes(contents.bool_contents()) : absl::Cord();
}

absl::StatusOr<Inputs> CollectInputs(const Model& model, const inference::ModelInferRequest& infer,
                                     const Attachments& attachments) {
  const int raw = infer.raw_input_contents_size();
  if (raw != 0 && raw != infer.inputs_size()) {
    return Invalid("raw_input_contents: has ", raw, " entries for ", infer.inputs_size(),
                   " inputs");
  }
  Inputs inputs;
  for (int i = 0; i < infer.inputs_size(); ++i) {
    const InputTensor& tensor = infer.inputs(i);
    if (std::ranges::count(model.inputs, tensor.name(), &TensorSpec::name) == 0) {
      const auto name = [](std::string* out, const TensorSpec& spec) { *out += spec.name; };
      return Invalid("inputs: the model has no input ", Quote(tensor.name()), "; it has ",
                     absl::StrJoin(model.inputs, ", ", name));
    }
    if (tensor.parameters().contains("shared_memory_region")) {
      return Invalid(tensor.name(), ": shared memory is not supported; send the data");
    }
    const Input input{&tensor,
                      raw > 0 ? attachments.Get(infer.raw_input_contents(i)) : TypedBytes(tensor)};
    if (!inputs.emplace(tensor.name(), input).second) return Invalid(tensor.name(), ": sent twice");
  }
  for (const TensorSpec& spec : model.inputs) {
    if (!spec.optional && !inputs.contains(spec.name)) return Invalid(spec.name, ": missing");
  }
  return inputs;
}

absl::StatusOr<v1::DType> ParseDatatype(absl::string_view field, const std::string& datatype) {
  for (const DType dtype :
       {DType::kF32, DType::kF16, DType::kBF16, DType::kI32, DType::kI64, DType::kF64}) {
    if (datatype == DatatypeName(dtype)) return static_cast<v1::DType>(dtype);
  }
  return Invalid(field, ": datatype ", Quote(datatype), " is not supported here");
}

absl::Status SetTensor(const Input& input, Attachments& attachments, v1::Tensor& out) {
  WARPLINE_ASSIGN_OR_RETURN(const v1::DType dtype,
                            ParseDatatype(input.tensor->name(), input.tensor->datatype()));
  out.set_dtype(dtype);
  *out.mutable_shape() = input.tensor->shape();
  out.set_data(attachments.Add(input.data));
  return absl::OkStatus();
}

template <typename T>
absl::StatusOr<std::vector<Number>> ReadAs(const Input& input) {
  const InputTensor& tensor = *input.tensor;
  const absl::StatusOr<int64_t> as_words = TensorBytes(DType::kI64, tensor.shape());
  if (!as_words.ok()) return Invalid(tensor.name(), ": ", as_words.status().message());
  const size_t count = *as_words / sizeof(int64_t);
  if (input.data.size() != count * sizeof(T)) {
    return Invalid(tensor.name(), ": shape ", ShapeText(tensor.shape()), " of ", tensor.datatype(),
                   " needs ", count * sizeof(T), " bytes, got ", input.data.size());
  }
  if (count > kMaxPlainBytes / sizeof(int32_t)) {
    return Invalid(tensor.name(), ": has ", count, " values; the limit is ",
                   kMaxPlainBytes / sizeof(int32_t));
  }
  std::vector<T> values(count);
  CopyBytes(input.data, values.data());
  return std::vector<Number>(values.begin(), values.end());
}

// An option's values. One that is advertised as FP32 takes any number; the rest take integers.
absl::StatusOr<std::vector<Number>> ReadNumbers(const Input& input, bool floats) {
  const std::string& type = input.tensor->datatype();
  if (type == "INT32") return ReadAs<int32_t>(input);
  if (type == "INT64") return ReadAs<int64_t>(input);
  if (type == "UINT32") return ReadAs<uint32_t>(input);
  if (type == "UINT64") return ReadAs<uint64_t>(input);
  if (type == "BOOL") return ReadAs<uint8_t>(input);
  if (floats && type == "FP32") return ReadAs<float>(input);
  if (floats && type == "FP64") return ReadAs<double>(input);
  return Invalid(input.tensor->name(), ": datatype is ", Quote(type), "; expected ",
                 floats ? "FP32" : "an integer type of 32 or 64 bits");
}

template <typename T>
T Saturate(Number value) {
  return static_cast<T>(
      std::clamp<Number>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

// Sets the numeric field of SampleRequest that has the input's name.
absl::Status SetOption(const Input& input, v1::SampleRequest& sample) {
  const std::string& name = input.tensor->name();
  const FieldDescriptor* field = v1::SampleRequest::descriptor()->FindFieldByName(name);
  const FieldDescriptor::CppType type = field->cpp_type();
  WARPLINE_ASSIGN_OR_RETURN(const std::vector<Number> values,
                            ReadNumbers(input, type == FieldDescriptor::CPPTYPE_FLOAT));
  if (!field->is_repeated() && values.size() != 1) {
    return Invalid(name, ": has ", values.size(), " values; expected 1",
                   name == "seed" ? ". A seed for each row goes in row_seeds" : "");
  }
  const google::protobuf::Reflection& reflection = *v1::SampleRequest::GetReflection();
  for (const Number value : values) {
    if (type == FieldDescriptor::CPPTYPE_FLOAT) {
      reflection.AddFloat(&sample, field, static_cast<float>(value));
    } else if (type == FieldDescriptor::CPPTYPE_INT64) {
      reflection.AddInt64(&sample, field, Saturate<int64_t>(value));
    } else if (type == FieldDescriptor::CPPTYPE_INT32) {
      reflection.SetInt32(&sample, field, Saturate<int32_t>(value));
    } else if (type == FieldDescriptor::CPPTYPE_BOOL) {
      reflection.SetBool(&sample, field, value != 0);
    } else {
      // A negative seed stands for its 64 bits.
      const uint64_t bits = value < 0 ? static_cast<int64_t>(value) : static_cast<uint64_t>(value);
      field->is_repeated() ? reflection.AddUInt64(&sample, field, bits)
                           : reflection.SetUInt64(&sample, field, bits);
    }
  }
  return absl::OkStatus();
}

// Makes a list of each row of a token matrix, in which -1 is padding. `added` gets the list and the
// index of each token.
template <typename List, typename Added>
absl::Status SetLists(const Input& input, google::protobuf::RepeatedPtrField<List>& lists,
                      Added added) {
  const InputTensor& tensor = *input.tensor;
  WARPLINE_ASSIGN_OR_RETURN(const std::vector<Number> tokens, ReadNumbers(input, false));
  WARPLINE_ASSIGN_OR_RETURN(const Matrix shape,
                            CheckMatrix(tensor.name(), DType::kI32, tensor.shape()));
  for (int64_t row = 0; row < shape.rows; ++row) {
    List& list = *lists.Add();
    for (int64_t i = row * shape.columns; i < (row + 1) * shape.columns; ++i) {
      if (tokens[i] == -1) continue;
      list.add_tokens(Saturate<int32_t>(tokens[i]));
      added(list, i);
    }
  }
  return absl::OkStatus();
}

absl::Status SetBias(const Inputs& inputs, v1::SampleRequest& sample) {
  const auto tokens = inputs.find("logit_bias_tokens");
  const auto values = inputs.find("logit_bias_values");
  if (tokens == inputs.end() && values == inputs.end()) return absl::OkStatus();
  if (tokens == inputs.end() || values == inputs.end() ||
      !std::ranges::equal(tokens->second.tensor->shape(), values->second.tensor->shape())) {
    return Invalid("logit_bias_tokens and logit_bias_values go together, with the same shape");
  }
  WARPLINE_ASSIGN_OR_RETURN(const std::vector<Number> biases, ReadNumbers(values->second, true));
  return SetLists(
      tokens->second, *sample.mutable_logit_bias(),
      [&](v1::LogitBias& list, int64_t i) { list.add_values(static_cast<float>(biases[i])); });
}

absl::Status SetSampleInput(const std::string& name, const Input& input, Request& request) {
  v1::SampleRequest& sample = *request.message.mutable_sample();
  Attachments& attachments = request.attachments;
  const auto nothing = [](v1::TokenList&, int64_t) {};
  if (name == "probs") return SetTensor(input, attachments, *sample.mutable_probs());
  if (name == "logits") return SetTensor(input, attachments, *sample.mutable_logits());
  if (name == "hidden") return SetTensor(input, attachments, *sample.mutable_hidden());
  if (name == "allowed_tokens") {
    return SetTensor(input, attachments, *sample.mutable_allowed_tokens());
  }
  if (name == "prompt_tokens") return SetLists(input, *sample.mutable_prompt_tokens(), nothing);
  if (name == "output_tokens") return SetLists(input, *sample.mutable_output_tokens(), nothing);
  return name.starts_with("logit_bias") ? absl::OkStatus() : SetOption(input, sample);
}

}  // namespace

absl::Status TranslateInputs(const Model& model, const inference::ModelInferRequest& infer,
                             Request& request) {
  if (model.samples) {
    request.message.mutable_sample()->set_weights(model.weights);
  } else {
    request.message.mutable_gemm()->set_weights(model.weights);
  }
  const auto& parameters = infer.parameters();
  if (const auto it = parameters.find("timeout"); it != parameters.end()) {
    const uint64_t microseconds = it->second.int64_param() | it->second.uint64_param();
    if (microseconds > 0) request.message.set_timeout_us(microseconds);
  }
  WARPLINE_ASSIGN_OR_RETURN(const Inputs inputs, CollectInputs(model, infer, request.attachments));
  if (model.samples) {
    for (const auto& [name, input] : inputs) {
      WARPLINE_RETURN_IF_ERROR(SetSampleInput(name, input, request));
    }
    return SetBias(inputs, *request.message.mutable_sample());
  }
  v1::GemmRequest& gemm = *request.message.mutable_gemm();
  if (const auto it = parameters.find("result_dtype"); it != parameters.end()) {
    WARPLINE_ASSIGN_OR_RETURN(const v1::DType dtype,
                              ParseDatatype("result_dtype", it->second.string_param()));
    gemm.set_result_dtype(dtype);
  }
  for (const auto& [name, input] : inputs) {
    WARPLINE_RETURN_IF_ERROR(
        SetTensor(input, request.attachments, name == "A" ? *gemm.mutable_a() : *gemm.mutable_b()));
  }
  return absl::OkStatus();
}

}  // namespace warpline::server
