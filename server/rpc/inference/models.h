// The models of the Open Inference Protocol: each is a view of one operation.
#ifndef WARPLINE_SERVER_RPC_INFERENCE_MODELS_H_
#define WARPLINE_SERVER_RPC_INFERENCE_MODELS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/weight_store.h"

namespace warpline::server {

inline constexpr char kModelVersion[] = "1";

struct TensorSpec {
  std::string name;
  std::string datatype;        // The one advertised. Others of its kind are taken too.
  std::vector<int64_t> shape;  // -1 is any size.
  bool optional = false;
};

struct Model {
  std::string name;
  bool samples = false;  // Otherwise it multiplies.
  std::string weights;   // The preloaded name, if any.
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
};

// An empty version is the latest.
absl::StatusOr<Model> FindModel(const std::string& name, const std::string& version,
                                const WeightStore& store);

// "FP16".
const char* DatatypeName(DType dtype);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_INFERENCE_MODELS_H_
