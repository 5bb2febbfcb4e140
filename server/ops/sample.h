#ifndef WARPLINE_SERVER_OPS_SAMPLE_H_
#define WARPLINE_SERVER_OPS_SAMPLE_H_

#include "server/ops/operation.h"

namespace warpline::server {

absl::StatusOr<Work> Sample(const v1::SampleRequest& request, const OpContext& context);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_SAMPLE_H_
