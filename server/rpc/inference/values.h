// The values of an input tensor or a parameter, whichever way the protocol carried them.
#ifndef WARPLINE_SERVER_RPC_INFERENCE_VALUES_H_
#define WARPLINE_SERVER_RPC_INFERENCE_VALUES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "inference/inference.pb.h"

namespace warpline::server {

using InputTensor = inference::ModelInferRequest::InferInputTensor;

struct Input {
  const InputTensor* tensor = nullptr;
  absl::Cord data;  // Raw: little-endian, and row-major.

  const std::string& name() const { return tensor->name(); }
};

// The raw form of a tensor's typed `contents`.
absl::Cord RawContents(const InputTensor& tensor);

// Holds every value of every datatype exactly.
using Number = long double;

// What an option takes. Integers serve for all three, but a bool is never taken for a number.
enum class Wanted { kIntegers, kFloats, kBools };

absl::StatusOr<std::vector<Number>> ReadNumbers(const Input& input, Wanted wanted);

// A parameter may also spell its value as text, since some clients can send no floats.
absl::StatusOr<Number> ReadNumber(const std::string& name,
                                  const inference::InferParameter& parameter, Wanted wanted);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_INFERENCE_VALUES_H_
