#ifndef WARPLINE_SERVER_OPS_TABLE_H_
#define WARPLINE_SERVER_OPS_TABLE_H_

#include "absl/types/span.h"
#include "server/ops/operation.h"

namespace warpline::server {

// Every operation. The session, the metrics and both protocols know of them only from here.
absl::Span<const Operation> Operations();

// Null for a request that has no kind.
const Operation* FindOperation(v1::RunRequest::KindCase kind);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_TABLE_H_
