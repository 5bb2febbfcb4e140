// Sets the option fields of a request message from inputs and parameters.
#ifndef WARPLINE_SERVER_RPC_INFERENCE_OPTIONS_H_
#define WARPLINE_SERVER_RPC_INFERENCE_OPTIONS_H_

#include "server/rpc/inference/models.h"
#include "server/rpc/inference/values.h"

namespace warpline::server {

using Message = google::protobuf::Message;

// For a field of numbers, or of lists of token ids.
absl::Status SetFromInput(const Field& field, const Input& input, Message& request);

// For a field of numbers, or one that takes a word.
absl::Status SetFromParameter(const Field& field, const inference::InferParameter& parameter,
                              Message& request);

// For a field of LogitBias lists. Either input may be null, which is an error.
absl::Status SetBias(const Field& field, const Input* tokens, const Input* values,
                     Message& request);

// From bools, or from words of 32 or 64 bits.
absl::Status SetMask(const Input& input, Attachments& attachments, v1::Tensor& mask);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_INFERENCE_OPTIONS_H_
