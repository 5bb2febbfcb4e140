#include "server/rpc/inference/models.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "server/base/quote.h"
#include "server/ops/table.h"
#include "server/rpc/protocol.h"

namespace warpline::server {
namespace {

constexpr char kMask[] = "allowed_tokens";
constexpr char kBitmask[] = "allowed_bitmask";

bool IsRequired(const ModelView& view, const Field& field) {
  return std::ranges::any_of(view.inputs, [&field](const char* input) {
    return absl::AsciiStrToLower(input) == field.name();
  });
}

// The weights are in the model's name, and other rows than the required ones make another model.
bool IsOption(const Field& field) {
  return field.name() != "weights" && field.name() != "into" &&
         (!IsTensor(field) || field.name() == kMask);
}

// The inputs that set a field which is not a matrix of floats.
std::vector<TensorSpec> SpecsOf(const Field& field) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): newer protobufs give a view.
  const std::string name(field.name());
  if (field.message_type() == v1::LogitBias::descriptor()) {
    return {{name + "_tokens", "INT32", {-1, -1}}, {name + "_values", "FP32", {-1, -1}}};
  }
  if (name == kMask) return {{kMask, "INT32", {-1, -1}}, {kBitmask, "INT32", {-1, -1}}};
  if (field.message_type() != nullptr) return {{name, "INT32", {-1, -1}}};
  if (field.enum_type() != nullptr) return {};  // A word, and so a parameter.
  const char* datatype = field.cpp_type() == Field::CPPTYPE_INT64 ? "INT32" : DatatypeOf(field);
  return {{name, datatype, {field.is_repeated() ? -1 : 1}}};
}

}  // namespace

std::vector<TensorSpec> Model::Inputs() const {
  std::vector<TensorSpec> specs;
  for (const char* input : view.inputs) {
    const Field& field = *FieldFor(input);
    specs.push_back(IsTensor(field) ? TensorSpec{input,
                                                 DatatypeName(shape ? shape->dtype : view.dtype),
                                                 {-1, shape ? shape->columns : -1}}
                                    : SpecsOf(field).front());
  }
  const auto& request = *RequestField(operation).message_type();
  for (int i = 0; view.lists_options && i < request.field_count(); ++i) {
    const Field& field = *request.field(i);
    if (!IsOption(field) || IsRequired(view, field)) continue;
    for (TensorSpec& spec : SpecsOf(field)) specs.emplace_back(std::move(spec)).optional = true;
  }
  return specs;
}

std::vector<TensorSpec> Model::Outputs() const {
  std::vector<TensorSpec> specs;
  for (const OutputView& output : operation.outputs) {
    const OutputSource source = SourceOf(output);
    if (IsTensor(*source.values)) {
      specs.push_back({output.name,
                       DatatypeName(shape ? shape->dtype : view.dtype),
                       {-1, shape ? shape->rows : -1}});
    } else {
      specs.push_back({output.name, DatatypeOf(*source.values),
                       std::vector<int64_t>(source.is_matrix() ? 2 : 1, -1)});
    }
  }
  return specs;
}

const Field* Model::FieldFor(const std::string& input) const {
  const auto& request = *RequestField(operation).message_type();
  if (std::ranges::count(view.inputs, input) > 0) {
    return request.FindFieldByName(absl::AsciiStrToLower(input));
  }
  if (input == kBitmask) return request.FindFieldByName(kMask);
  if (input == "logit_bias_tokens" || input == "logit_bias_values") {
    return request.FindFieldByName("logit_bias");
  }
  const Field* field = request.FindFieldByName(input);
  return field != nullptr && IsOption(*field) && input != "logit_bias" ? field : nullptr;
}

OutputSource Model::SourceOf(const OutputView& output) const {
  const std::pair<std::string, std::string> path = absl::StrSplit(output.field, '.');
  const Field* field = ResponseField(operation).message_type()->FindFieldByName(path.first);
  if (path.second.empty()) return {.values = field};
  return {field, field->message_type()->FindFieldByName(path.second)};
}

absl::StatusOr<Model> FindModel(const std::string& name, const std::string& version,
                                const WeightStore& store) {
  if (!version.empty() && version != kModelVersion) {
    return absl::NotFoundError(
        absl::StrCat("model_version: there is no version ", Quote(version), "; expected 1"));
  }
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, absl::MaxSplits('.', 1));
  const std::shared_ptr<const Weights> weights = store.Find(parts.second);
  for (const Operation& operation : Operations()) {
    for (const ModelView& view : operation.models) {
      if (!view.takes_weights && name == view.name) return Model{name, operation, view};
      if (view.takes_weights && weights != nullptr && parts.first == view.name) {
        return Model{name, operation, view, parts.second, *weights};
      }
    }
  }
  std::vector<std::string> names;
  for (const Operation& operation : Operations()) {
    for (const ModelView& view : operation.models) {
      names.push_back(absl::StrCat(view.name, view.takes_weights ? ".NAME" : ""));
    }
  }
  return absl::NotFoundError(absl::StrCat("model_name: there is no model ", Quote(name),
                                          "; expected one of ", absl::StrJoin(names, ", "),
                                          ", where NAME is the name or id of resident weights"));
}

const char* DatatypeName(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "FP32";
    case DType::kF16:
      return "FP16";
    case DType::kBF16:
      return "BF16";
    case DType::kI32:
      return "INT32";
    case DType::kI64:
      return "INT64";
    case DType::kF64:
      return "FP64";
    case DType::kBool:
      return "BOOL";
  }
  return "INVALID";
}

const char* DatatypeOf(const Field& field) {
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
      return "INT32";
    case Field::CPPTYPE_INT64:
      return "INT64";
    case Field::CPPTYPE_UINT64:
      return "UINT64";
    case Field::CPPTYPE_FLOAT:
      return "FP32";
    case Field::CPPTYPE_BOOL:
      return "BOOL";
    default:
      return "INVALID";
  }
}

}  // namespace warpline::server
