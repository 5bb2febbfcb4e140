#ifndef WARPLINE_SERVER_RPC_INFERENCE_OUTPUTS_H_
#define WARPLINE_SERVER_RPC_INFERENCE_OUTPUTS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "inference/inference.pb.h"
#include "server/rpc/inference/models.h"

namespace warpline::server {

// Turns the replies to one request into the outputs of a response.
class Outputs {
 public:
  // `run` is the translation of `infer`.
  static absl::StatusOr<Outputs> Choose(const Model& model,
                                        const inference::ModelInferRequest& infer,
                                        const v1::RunRequest& run);

  // For each reply that is not an error, in order.
  void Add(const Reply& reply, inference::ModelInferResponse& response);

  // After the last.
  void WriteTo(inference::ModelInferResponse& response, Attachments& attachments) const;

 private:
  struct Output {
    const char* name;
    OutputSource source;
    int64_t width = 0;  // Of a matrix.
    bool even_if_empty = false;
    std::string datatype;
    std::vector<int64_t> shape;
    absl::Cord data;
  };

  static void Fill(const google::protobuf::Message& result, const Attachments& attachments,
                   Output& output);

  const Field* result_field_ = nullptr;
  std::vector<Output> outputs_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_INFERENCE_OUTPUTS_H_
