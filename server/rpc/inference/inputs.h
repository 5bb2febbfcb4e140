#ifndef WARPLINE_SERVER_RPC_INFERENCE_INPUTS_H_
#define WARPLINE_SERVER_RPC_INFERENCE_INPUTS_H_

#include "inference/inference.pb.h"
#include "server/rpc/inference/models.h"
#include "server/rpc/protocol.h"

namespace warpline::server {

// Fills `request.message` from the inputs and parameters of `infer`, which was decoded into
// `request.attachments`. Raw tensors stay where they are, and the operation checks them.
absl::Status TranslateInputs(const Model& model, const inference::ModelInferRequest& infer,
                             Request& request);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_INFERENCE_INPUTS_H_
