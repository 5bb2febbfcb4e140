#include "server/rpc/inference/options.h"

#include <google/protobuf/reflection.h>

#include <algorithm>
#include <limits>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "server/base/quote.h"
#include "server/ops/operand.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

template <typename T>
T Saturate(Number value) {
  return static_cast<T>(
      std::clamp<Number>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

Wanted WantedBy(const Field& field) {
  if (field.cpp_type() == Field::CPPTYPE_BOOL) return Wanted::kBools;
  return field.cpp_type() == Field::CPPTYPE_FLOAT ? Wanted::kFloats : Wanted::kIntegers;
}

template <typename T>
void Put(const Field& field, T value, Message& request,
         void (google::protobuf::Reflection::*set)(Message*, const Field*, T) const) {
  const google::protobuf::Reflection& reflection = *request.GetReflection();
  if (field.is_repeated())
    return reflection.GetMutableRepeatedFieldRef<T>(&request, &field).Add(value);
  (reflection.*set)(&request, &field, value);
}

absl::Status SetNumbers(const Field& field, absl::Span<const Number> values, Message& request) {
  using google::protobuf::Reflection;
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): newer protobufs give a view.
  const std::string name(field.name());
  if (!field.is_repeated() && values.size() != 1) {
    return Invalid(name, ": has ", values.size(), " values; expected 1",
                   name == "seed" ? ". A seed for each row goes in row_seeds" : "");
  }
  for (const Number value : values) {
    if (field.cpp_type() == Field::CPPTYPE_FLOAT) {
      Put(field, static_cast<float>(value), request, &Reflection::SetFloat);
    } else if (field.cpp_type() == Field::CPPTYPE_INT64) {
      Put(field, Saturate<int64_t>(value), request, &Reflection::SetInt64);
    } else if (field.cpp_type() == Field::CPPTYPE_INT32) {
      Put(field, Saturate<int32_t>(value), request, &Reflection::SetInt32);
    } else if (field.cpp_type() == Field::CPPTYPE_BOOL) {
      Put(field, value != 0, request, &Reflection::SetBool);
    } else if (value >= 0) {
      Put(field, static_cast<uint64_t>(value), request, &Reflection::SetUInt64);
    } else if (absl::StrContains(name, "seed")) {  // A negative seed stands for its 64 bits.
      Put(field, static_cast<uint64_t>(Saturate<int64_t>(value)), request, &Reflection::SetUInt64);
    } else {
      return Invalid(name, ": ", Saturate<int64_t>(value), " is out of range; expected at least 0");
    }
  }
  return absl::OkStatus();
}

// A word is the end of a value's name, in any case. Types also go by Triton's and NumPy's names.
absl::Status SetWord(const Field& field, const std::string& word, Message& request) {
  const std::string wanted =
      absl::StrReplaceAll(absl::AsciiStrToUpper(word), {{"FP", "F"}, {"FLOAT", "F"}});
  std::vector<std::string> choices;
  for (int i = 1; i < field.enum_type()->value_count(); ++i) {
    const auto& value = *field.enum_type()->value(i);
    const std::string ending(value.name().substr(value.name().rfind('_') + 1));
    if (ending == wanted) {
      request.GetReflection()->SetEnum(&request, &field, &value);
      return absl::OkStatus();
    }
    choices.push_back(absl::AsciiStrToLower(ending));
  }
  return Invalid(field.name(), ": ", Quote(word), " is not one of ", absl::StrJoin(choices, ", "));
}

// An input of one dimension is a single row.
absl::StatusOr<Matrix> ShapeOf(const Input& input, DType dtype) {
  const auto& shape = input.tensor->shape();
  return shape.size() == 1 ? CheckMatrix(input.name(), dtype, {1, shape[0]})
                           : CheckMatrix(input.name(), dtype, shape);
}

// Adds a list to `field` for each row of a matrix of ids, in which negative ones are padding.
// `added` gets the list, and the index in the matrix of each id that went into it.
absl::Status SetLists(const Field& field, const Input& input, Message& request,
                      absl::FunctionRef<void(Message&, int64_t)> added) {
  WARPLINE_ASSIGN_OR_RETURN(const std::vector<Number> ids, ReadNumbers(input, Wanted::kIntegers));
  WARPLINE_ASSIGN_OR_RETURN(const Matrix shape, ShapeOf(input, DType::kI32));
  if (shape.rows == 0 && field.message_type() == v1::AllowedIds::descriptor()) {
    return Invalid(input.name(), ": has no rows; expected 1, or one for each row");
  }
  const Field* tokens = field.message_type()->FindFieldByName("tokens");
  for (int64_t row = 0; row < shape.rows; ++row) {
    Message& list = *request.GetReflection()->AddMessage(&request, &field);
    for (int64_t i = row * shape.columns; i < (row + 1) * shape.columns; ++i) {
      if (ids[i] < 0) continue;
      list.GetReflection()->AddInt32(&list, tokens, Saturate<int32_t>(ids[i]));
      added(list, i);
    }
  }
  return absl::OkStatus();
}

absl::Cord PackBools(const absl::Cord& bools, const Matrix& shape, int64_t words) {
  std::string bits(shape.rows * words * sizeof(uint32_t), '\0');
  int64_t row_start = 0;
  int64_t token = 0;
  for (const absl::string_view chunk : bools.Chunks()) {
    for (const char allowed : chunk) {
      bits[row_start + token / 8] |= static_cast<char>((allowed != 0) << (token % 8));
      if (++token < shape.columns) continue;
      token = 0;
      row_start += words * sizeof(uint32_t);
    }
  }
  return absl::Cord(std::move(bits));
}

}  // namespace

absl::Status SetFromInput(const Field& field, const Input& input, Message& request) {
  if (field.enum_type() != nullptr) {
    return Invalid(input.name(), ": takes a word, so send it as a parameter of the request");
  }
  if (field.message_type() != nullptr) {
    return SetLists(field, input, request, [](Message&, int64_t) {});
  }
  WARPLINE_ASSIGN_OR_RETURN(const std::vector<Number> values, ReadNumbers(input, WantedBy(field)));
  return SetNumbers(field, values, request);
}

absl::Status SetFromParameter(const Field& field, const inference::InferParameter& parameter,
                              Message& request) {
  if (field.enum_type() != nullptr) return SetWord(field, parameter.string_param(), request);
  WARPLINE_ASSIGN_OR_RETURN(const Number value,
                            ReadNumber(std::string(field.name()), parameter, WantedBy(field)));
  return SetNumbers(field, {value}, request);
}

absl::Status SetBias(const Field& field, const Input* tokens, const Input* values,
                     Message& request) {
  if (tokens == nullptr || values == nullptr ||
      !std::ranges::equal(tokens->tensor->shape(), values->tensor->shape())) {
    return Invalid("logit_bias_tokens and logit_bias_values go together, with the same shape");
  }
  WARPLINE_ASSIGN_OR_RETURN(const std::vector<Number> biases,
                            ReadNumbers(*values, Wanted::kFloats));
  return SetLists(field, *tokens, request, [&biases](Message& list, int64_t i) {
    static_cast<v1::LogitBias&>(list).add_values(static_cast<float>(biases[i]));
  });
}

absl::Status SetMask(const Input& input, Attachments& attachments, v1::Tensor& mask) {
  const std::string& type = input.tensor->datatype();
  const bool says_bitmask = input.name() == "allowed_bitmask";
  DType dtype = DType::kI32;
  if (type == "BOOL" && !says_bitmask) {
    dtype = DType::kBool;
  } else if (absl::EndsWith(type, "INT64") && says_bitmask) {
    dtype = DType::kI64;
  } else if (!absl::EndsWith(type, "INT32")) {
    return Invalid(input.name(), ": datatype is ", Quote(type),
                   ". Send a bool for each token as allowed_tokens, words of 32 or 64 tokens as "
                   "allowed_bitmask, or token ids as allowed_ids");
  }
  WARPLINE_ASSIGN_OR_RETURN(const Matrix shape, ShapeOf(input, dtype));
  if (static_cast<int64_t>(input.data.size()) != shape.bytes()) {
    return Invalid(input.name(), ": shape ", Dimensions(shape), " of ", type, " needs ",
                   shape.bytes(), " bytes, got ", input.data.size());
  }
  const int64_t words = dtype == DType::kBool ? (shape.columns + 31) / 32
                                              : shape.row_bytes() / ElementBytes(DType::kI32);
  mask.set_dtype(v1::D_TYPE_I32);
  mask.add_shape(shape.rows);
  mask.add_shape(words);
  mask.set_data(
      attachments.Add(dtype == DType::kBool ? PackBools(input.data, shape, words) : input.data));
  return absl::OkStatus();
}

}  // namespace warpline::server
