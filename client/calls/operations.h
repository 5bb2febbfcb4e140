// The calls of warpline::Client. Each blocks, and may leave the caller's memory borrowed.
#ifndef WARPLINE_CLIENT_CALLS_OPERATIONS_H_
#define WARPLINE_CLIENT_CALLS_OPERATIONS_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/runtime/call_context.h"
#include "client/transport/client_core.h"
#include "warpline/types.h"

namespace warpline::client {

absl::StatusOr<SampleResult> Sample(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                    const SampleArgs& args);
absl::StatusOr<GemmResult> Gemm(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                const GemmArgs& args);

absl::StatusOr<ServerInfo> Info(const ClientCore& core, CallContext& call);
absl::StatusOr<std::vector<TensorInfo>> List(const ClientCore& core, CallContext& call);
absl::Status Delete(const ClientCore& core, CallContext& call, const std::string& id);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_CALLS_OPERATIONS_H_
