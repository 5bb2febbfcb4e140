// Between the store's weights and the messages that describe them.
#ifndef WARPLINE_SERVER_OPS_WEIGHTS_MESSAGES_H_
#define WARPLINE_SERVER_OPS_WEIGHTS_MESSAGES_H_

#include "server/ops/operation.h"
#include "server/ops/upload.h"

namespace warpline::server {

absl::StatusOr<UploadShape> CheckHeader(const v1::TensorHeader& header);

void Describe(const StoredWeights& stored, v1::TensorInfo& info);

// A reply with that description in `put`.
Reply DescribingReply(const StoredWeights& stored);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_WEIGHTS_MESSAGES_H_
