#include "server/rpc/inference/values.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

#include "absl/strings/numbers.h"
#include "proto/codec.h"
#include "server/base/errors.h"
#include "server/base/quote.h"
#include "tensor/half.h"
#include "tensor/shape.h"

namespace warpline::server {
namespace {

// Small integers travel in a wider field.
template <typename Raw, typename T>
absl::Cord Narrowed(const google::protobuf::RepeatedField<T>& values) {
  const std::vector<Raw> raw(values.begin(), values.end());
  return absl::Cord({reinterpret_cast<const char*>(raw.data()), raw.size() * sizeof(Raw)});
}

template <typename T>
absl::Cord AsRaw(const google::protobuf::RepeatedField<T>& values) {
  return absl::Cord({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
}

template <typename T, typename Widen = std::identity>
absl::StatusOr<std::vector<Number>> ReadAs(const Input& input, Widen widen = {}) {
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
  std::vector<Number> numbers(count);
  std::ranges::transform(values, numbers.begin(), widen);
  return numbers;
}

const char* Expected(Wanted wanted) {
  if (wanted == Wanted::kBools) return "a bool";
  return wanted == Wanted::kFloats ? "a number" : "an integer";
}

std::optional<Number> Parse(const std::string& text, Wanted wanted) {
  if (bool flag = false; wanted == Wanted::kBools && absl::SimpleAtob(text, &flag)) return flag;
  if (int64_t whole = 0; absl::SimpleAtoi(text, &whole)) return whole;
  if (uint64_t large = 0; absl::SimpleAtoi(text, &large)) return large;
  if (double real = 0; wanted == Wanted::kFloats && absl::SimpleAtod(text, &real)) return real;
  return std::nullopt;
}

}  // namespace

absl::Cord RawContents(const InputTensor& tensor) {
  const std::string& type = tensor.datatype();
  const inference::InferTensorContents& contents = tensor.contents();
  if (type == "FP32") return AsRaw(contents.fp32_contents());
  if (type == "FP64") return AsRaw(contents.fp64_contents());
  if (type == "INT8") return Narrowed<int8_t>(contents.int_contents());
  if (type == "INT16") return Narrowed<int16_t>(contents.int_contents());
  if (type == "INT32") return AsRaw(contents.int_contents());
  if (type == "INT64") return AsRaw(contents.int64_contents());
  if (type == "UINT8") return Narrowed<uint8_t>(contents.uint_contents());
  if (type == "UINT16") return Narrowed<uint16_t>(contents.uint_contents());
  if (type == "UINT32") return AsRaw(contents.uint_contents());
  if (type == "UINT64") return AsRaw(contents.uint64_contents());
  return type == "BOOL" ? AsRaw(contents.bool_contents()) : absl::Cord();
}

absl::StatusOr<std::vector<Number>> ReadNumbers(const Input& input, Wanted wanted) {
  const std::string& type = input.tensor->datatype();
  if (type == "INT8") return ReadAs<int8_t>(input);
  if (type == "INT16") return ReadAs<int16_t>(input);
  if (type == "INT32") return ReadAs<int32_t>(input);
  if (type == "INT64") return ReadAs<int64_t>(input);
  if (type == "UINT8" || (type == "BOOL" && wanted == Wanted::kBools))
    return ReadAs<uint8_t>(input);
  if (type == "UINT16") return ReadAs<uint16_t>(input);
  if (type == "UINT32") return ReadAs<uint32_t>(input);
  if (type == "UINT64") return ReadAs<uint64_t>(input);
  if (wanted == Wanted::kFloats) {
    if (type == "FP16") return ReadAs<uint16_t>(input, F16ToFloat);
    if (type == "BF16") return ReadAs<uint16_t>(input, BF16ToFloat);
    if (type == "FP32") return ReadAs<float>(input);
    if (type == "FP64") return ReadAs<double>(input);
  }
  return Invalid(input.name(), ": datatype is ", Quote(type), "; expected ", Expected(wanted));
}

absl::StatusOr<Number> ReadNumber(const std::string& name,
                                  const inference::InferParameter& parameter, Wanted wanted) {
  if (parameter.has_int64_param()) return parameter.int64_param();
  if (parameter.has_uint64_param()) return parameter.uint64_param();
  if (parameter.has_bool_param() && wanted == Wanted::kBools) return parameter.bool_param();
  if (parameter.has_double_param()) {
    const double real = parameter.double_param();
    // Past 2^53, a float may no longer be the integer that the caller wrote.
    const bool whole = std::abs(real) < 0x1p53 && real == std::trunc(real);
    if (wanted == Wanted::kFloats || whole) return real;
  }
  if (const std::optional<Number> parsed = Parse(parameter.string_param(), wanted)) return *parsed;
  return Invalid(name, ": the parameter ", Quote(parameter.ShortDebugString()), " is not ",
                 Expected(wanted));
}

}  // namespace warpline::server
