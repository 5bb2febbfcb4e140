// The models of the Open Inference Protocol. Each is a view of one operation, and is described from
// that operation's messages.
#ifndef WARPLINE_SERVER_RPC_INFERENCE_MODELS_H_
#define WARPLINE_SERVER_RPC_INFERENCE_MODELS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/ops/operation.h"
#include "server/store/weight_store.h"

namespace warpline::server {

inline constexpr char kModelVersion[] = "1";

using Field = google::protobuf::FieldDescriptor;

struct TensorSpec {
  std::string name;
  std::string datatype;        // The one advertised. Others of its kind are taken too.
  std::vector<int64_t> shape;  // -1 is any size.
  bool optional = false;
};

// The field of a response that an output comes from.
struct OutputSource {
  const Field* lists = nullptr;  // If set, `values` is a field of each message in this one.
  const Field* values = nullptr;

  bool is_matrix() const { return lists != nullptr && values->is_repeated(); }
};

struct Model {
  std::string name;
  const Operation& operation;
  const ModelView& view;
  std::string weights;          // The id or name, if it takes any.
  std::optional<Matrix> shape;  // Of those weights.

  std::vector<TensorSpec> Inputs() const;
  std::vector<TensorSpec> Outputs() const;

  // The field of the request that an input or parameter sets, or null. Two inputs set a list of
  // biases, and two set a mask.
  const Field* FieldFor(const std::string& input) const;
  OutputSource SourceOf(const OutputView& output) const;
};

// An empty version is the latest.
absl::StatusOr<Model> FindModel(const std::string& name, const std::string& version,
                                const WeightStore& store);

// "FP16".
const char* DatatypeName(DType dtype);
// Of a field that holds numbers, as it is sent back.
const char* DatatypeOf(const Field& field);

inline bool IsTensor(const Field& field) {
  return field.message_type() == v1::Tensor::descriptor();
}

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_INFERENCE_MODELS_H_
