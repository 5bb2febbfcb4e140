// Between the store's weights and the messages that describe them.
#ifndef WARPLINE_SERVER_OPS_WEIGHTS_MESSAGES_H_
#define WARPLINE_SERVER_OPS_WEIGHTS_MESSAGES_H_

#include "server/ops/operation.h"
#include "server/ops/upload.h"

namespace warpline::server {

// Checks everything but the name.
absl::StatusOr<UploadHeader> CheckHeader(const v1::TensorHeader& header,
                                         const Attachments& attachments);

void Describe(const StoredWeights& stored, v1::TensorInfo& info);

// A reply with that description in `put`.
Reply DescribingReply(const StoredWeights& stored);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_WEIGHTS_MESSAGES_H_
