// The two ways to send an [N, K] operand to the replica at the other end of a stream.
#ifndef WARPLINE_CLIENT_WEIGHTS_UPLOAD_H_
#define WARPLINE_CLIENT_WEIGHTS_UPLOAD_H_

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "client/transport/client_core.h"
#include "client/transport/exchange.h"
#include "warpline/types.h"

namespace warpline::client {

struct WeightsContent {
  // Errors name `field`.
  static absl::StatusOr<WeightsContent> From(const char* field, const MatrixView& matrix,
                                             DType f32_as);
  static absl::StatusOr<WeightsContent> From(const char* field, MatrixReader matrix, DType f32_as);

  DType dtype = DType::kF16;
  int64_t rows = 0;
  int64_t columns = 0;
  DType stored_as = DType::kF16;
  std::function<absl::StatusOr<absl::Cord>(CallContext&, RowRange)> read;
};

// Uploads lasting weights.
absl::StatusOr<TensorInfo> PutWeights(const ClientCore& core, CallContext& call,
                                      StreamPool::Lease& lease, const WeightsContent& content);

// Creates a temporary on `owner`, with which it ends, and gives its id. It is written through
// `lease` and as many other streams to that replica as will help.
absl::StatusOr<std::string> PutTemporary(ClientCore& core, CallContext& call,
                                         StreamPool::Lease& owner, StreamPool::Lease& lease,
                                         const WeightsContent& content);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_WEIGHTS_UPLOAD_H_
