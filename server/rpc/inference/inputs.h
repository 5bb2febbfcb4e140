#ifndef WARPLINE_SERVER_RPC_INFERENCE_INPUTS_H_
#define WARPLINE_SERVER_RPC_INFERENCE_INPUTS_H_

#include "inference/inference.pb.h"
#include "server/rpc/inference/models.h"
#include "server/rpc/protocol.h"

namespace warpline::server {

using Parameters = google::protobuf::Map<std::string, inference::InferParameter>;

// Refuses any parameter of an input or output that asks for something.
absl::Status CheckTensorParameters(const std::string& tensor, const Parameters& parameters);

// Fills `request.message` from the inputs and parameters of `infer`, which was decoded into
// `request.attachments`. Raw tensors stay where they are, and the operation checks them. Whatever
// it cannot use is an error, except Triton's own hints.
absl::Status TranslateInputs(const Model& model, const inference::ModelInferRequest& infer,
                             Request& request);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_INFERENCE_INPUTS_H_
