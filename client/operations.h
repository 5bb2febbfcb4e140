// The calls of warpline::Client. Each blocks, and may leave the caller's memory borrowed.
#ifndef WARPLINE_CLIENT_OPERATIONS_H_
#define WARPLINE_CLIENT_OPERATIONS_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/call.h"
#include "client/session.h"
#include "warpline/types.h"

namespace warpline::client {

absl::StatusOr<SampleResult> Sample(Session& session, Call& call, const SampleArgs& args);
absl::StatusOr<GemmResult> Gemm(const std::shared_ptr<Session>& session, Call& call,
                                const GemmArgs& args);

absl::StatusOr<ServerInfo> Info(const Session& session, Call& call);
absl::StatusOr<std::vector<TensorInfo>> List(const Session& session, Call& call);
absl::Status Delete(const Session& session, Call& call, const std::string& id);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_OPERATIONS_H_
