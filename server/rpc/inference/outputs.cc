#include "server/rpc/inference/outputs.h"

#include <google/protobuf/reflection.h>

#include <algorithm>
#include <limits>

#include "server/base/errors.h"
#include "server/base/quote.h"
#include "server/rpc/inference/inputs.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using google::protobuf::Message;
using google::protobuf::Reflection;

constexpr int kBadRowsNamed = 100;

// Appends the field's values, padded to `width` with -1 or -inf. Returns how many it has.
template <typename T>
int64_t Append(const Message& message, const Field& field, int64_t width,
               T (Reflection::*get)(const Message&, const Field*) const, std::string& out) {
  const Reflection& reflection = *message.GetReflection();
  std::vector<T> values;
  if (field.is_repeated()) {
    const auto repeated = reflection.GetRepeatedFieldRef<T>(message, &field);
    values.reserve(repeated.size());
    for (int i = 0; i < repeated.size(); ++i) values.push_back(repeated.Get(i));
  } else if (!field.has_presence() || reflection.HasField(message, &field)) {
    values.push_back((reflection.*get)(message, &field));
  }
  const int64_t count = std::ssize(values);
  using Limits = std::numeric_limits<T>;
  values.resize(std::max(count, width), Limits::has_infinity ? -Limits::infinity() : T(-1));
  out.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
  return count;
}

int64_t AppendNumbers(const Message& message, const Field& field, int64_t width, std::string& out) {
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
      return Append(message, field, width, &Reflection::GetInt32, out);
    case Field::CPPTYPE_INT64:
      return Append(message, field, width, &Reflection::GetInt64, out);
    case Field::CPPTYPE_UINT64:
      return Append(message, field, width, &Reflection::GetUInt64, out);
    default:
      return Append(message, field, width, &Reflection::GetFloat, out);
  }
}

// What a result says beside its outputs.
void AddParameters(const Message& result, inference::ModelInferResponse& response) {
  const Reflection& reflection = *result.GetReflection();
  const auto& type = *result.GetDescriptor();
  auto& parameters = *response.mutable_parameters();
  const std::string weights = reflection.GetString(result, type.FindFieldByName("weights"));
  if (!weights.empty()) parameters["weights"].set_string_param(weights);
  const Field* bad_rows = type.FindFieldByName("bad_rows");
  const int count = bad_rows == nullptr ? 0 : reflection.FieldSize(result, bad_rows);
  for (int i = 0; i < std::min(count, kBadRowsNamed); ++i) {
    const auto& bad =
        static_cast<const v1::BadRow&>(reflection.GetRepeatedMessage(result, bad_rows, i));
    absl::StrAppend(parameters["bad_rows"].mutable_string_param(), "row ", bad.row(), " ",
                    bad.reason(), "\n");
  }
  if (count <= kBadRowsNamed) return;
  absl::StrAppend(parameters["bad_rows"].mutable_string_param(), "and ", count - kBadRowsNamed,
                  " more\n");
}

}  // namespace

absl::StatusOr<Outputs> Outputs::Choose(const Model& model,
                                        const inference::ModelInferRequest& infer,
                                        const v1::RunRequest& run) {
  const Message& request =
      v1::RunRequest::GetReflection()->GetMessage(run, &RequestField(model.operation));
  Outputs chosen;
  chosen.result_field_ = &ResponseField(model.operation);
  const auto add = [&](const OutputView& view, bool named) {
    Output output{view.name, model.SourceOf(view), 0, named || chosen.outputs_.empty()};
    if (view.option != nullptr) {
      const Field* option = request.GetDescriptor()->FindFieldByName(view.option);
      const Reflection& reflection = *request.GetReflection();
      if (output.source.is_matrix()) output.width = reflection.GetInt32(request, option);
      output.even_if_empty |=
          output.source.is_matrix() ? output.width > 0 : reflection.HasField(request, option);
    }
    chosen.outputs_.push_back(output);
  };
  const std::vector<OutputView>& views = model.operation.outputs;
  for (const auto& wanted : infer.outputs()) {
    const auto view = std::ranges::find(views, wanted.name(), &OutputView::name);
    if (view == views.end()) {
      return Invalid("outputs: the model has no output ", Quote(wanted.name()));
    }
    if (std::ranges::count(chosen.outputs_, wanted.name(), &Output::name) > 0) {
      return Invalid(wanted.name(), ": asked for twice");
    }
    WARPLINE_RETURN_IF_ERROR(CheckTensorParameters(wanted.name(), wanted.parameters()));
    add(*view, /*named=*/true);
  }
  if (infer.outputs().empty()) {
    for (const OutputView& view : views) add(view, /*named=*/false);
  }
  return chosen;
}

void Outputs::Add(const Reply& reply, inference::ModelInferResponse& response) {
  const Message& result =
      v1::RunResponse::GetReflection()->GetMessage(reply.message, result_field_);
  for (Output& output : outputs_) Fill(result, reply.attachments, output);
  if (reply.message.done()) AddParameters(result, response);
}

void Outputs::WriteTo(inference::ModelInferResponse& response, Attachments& attachments) const {
  for (const Output& output : outputs_) {
    if (output.data.empty() && !output.even_if_empty) continue;
    auto& tensor = *response.add_outputs();
    tensor.set_name(output.name);
    tensor.set_datatype(output.datatype);
    tensor.mutable_shape()->Add(output.shape.begin(), output.shape.end());
    response.add_raw_output_contents(attachments.Add(output.data));
  }
}

void Outputs::Fill(const Message& result, const Attachments& attachments, Output& output) {
  const Reflection& reflection = *result.GetReflection();
  const auto& [lists, values] = output.source;
  if (IsTensor(*values)) {  // It comes in ranges of rows.
    const auto& range = static_cast<const v1::Tensor&>(reflection.GetMessage(result, values));
    output.datatype = DatatypeName(static_cast<DType>(range.dtype()));
    output.shape = {range.shape(0) + (output.shape.empty() ? 0 : output.shape[0]), range.shape(1)};
    output.data.Append(attachments.Get(range.data()));
    return;
  }
  std::string bytes;
  output.datatype = DatatypeOf(*values);
  output.shape = {lists == nullptr ? AppendNumbers(result, *values, 0, bytes)
                                   : reflection.FieldSize(result, lists)};
  for (int row = 0; lists != nullptr && row < output.shape[0]; ++row) {
    AppendNumbers(reflection.GetRepeatedMessage(result, lists, row), *values, output.width, bytes);
  }
  if (output.source.is_matrix()) output.shape.push_back(output.width);
  output.data = absl::Cord(std::move(bytes));
}

}  // namespace warpline::server
