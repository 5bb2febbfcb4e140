// The two ways to send an [N, K] operand to the replica at the other end of a stream.
#ifndef WARPLINE_CLIENT_WEIGHTS_UPLOAD_H_
#define WARPLINE_CLIENT_WEIGHTS_UPLOAD_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "client/transport/client_core.h"
#include "client/transport/exchange.h"
#include "warpline/types.h"

namespace warpline::client {

// A matrix to send, and how to get its bytes.
struct WeightsContent {
  // Errors name `field`.
  static absl::StatusOr<WeightsContent> From(const char* field, const MatrixView& matrix,
                                             PutOptions put);
  static absl::StatusOr<WeightsContent> From(const char* field, MatrixReader matrix,
                                             PutOptions put);

  DType stored_as() const { return dtype == DType::kF32 ? put.f32_as : dtype; }

  DType dtype = DType::kF16;
  int64_t rows = 0;
  int64_t columns = 0;
  PutOptions put;
  std::function<absl::StatusOr<absl::Cord>(CallContext&, RowRange)> read;
  // For lasting weights: the size of the pieces, and a hash of each from the first upload.
  int64_t piece_bytes = 0;
  std::shared_ptr<const std::vector<size_t>> fingerprints;
};

// Uploads lasting weights, and adds the hash of each piece to `fingerprints` if that is given. If
// `content` has fingerprints, a piece that differs is never sent, so nothing becomes resident.
absl::StatusOr<TensorInfo> PutWeights(CallContext& call, StreamPool::Lease& lease,
                                      const WeightsContent& content,
                                      std::vector<size_t>* fingerprints = nullptr);

absl::Status MatrixHasChanged();

// Creates a temporary on `owner`, with which it ends, and gives its id. It is written through
// `owner`, which keeps the server from closing that as idle, and as many other streams as will
// help.
absl::StatusOr<std::string> PutTemporary(ClientCore& core, CallContext& call,
                                         StreamPool::Lease& owner, const WeightsContent& content);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_WEIGHTS_UPLOAD_H_
