#ifndef WARPLINE_SERVER_OPS_GEMM_H_
#define WARPLINE_SERVER_OPS_GEMM_H_

#include "server/ops/operation.h"

namespace warpline::server {

absl::StatusOr<Work> Gemm(const v1::GemmRequest& request, const OpContext& context);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_GEMM_H_
