// The calls of warpline::Client. Each blocks, and may leave the caller's memory borrowed.
#ifndef WARPLINE_CLIENT_CALLS_OPERATIONS_H_
#define WARPLINE_CLIENT_CALLS_OPERATIONS_H_

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/runtime/async_calls.h"
#include "client/runtime/call_context.h"
#include "client/transport/client_core.h"
#include "client/weights/upload.h"
#include "warpline/types.h"

namespace warpline::client {

absl::StatusOr<SampleResult> Sample(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                    const SampleArgs& args);
absl::StatusOr<ScoreResult> Score(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                  const ScoreArgs& args);
absl::StatusOr<TopResult> Top(const std::shared_ptr<ClientCore>& core, CallContext& call,
                              const TopArgs& args);
absl::StatusOr<GemmResult> Gemm(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                const GemmArgs& args);

// Each is null if the call has no shortcut. `args` must last until `done` has run.
std::shared_ptr<Shortcut> FindShortcut(ClientCore& core, CallContext& call, const SampleArgs& args,
                                       std::function<void(SampleResult)> done);
std::shared_ptr<Shortcut> FindShortcut(ClientCore& core, CallContext& call, const ScoreArgs& args,
                                       std::function<void(ScoreResult)> done);
std::shared_ptr<Shortcut> FindShortcut(ClientCore& core, CallContext& call, const TopArgs& args,
                                       std::function<void(TopResult)> done);

absl::StatusOr<Weights> Put(ClientCore& core, CallContext& call, WeightsContent content);

absl::StatusOr<ServerInfo> Info(const ClientCore& core, CallContext& call);
absl::StatusOr<std::vector<TensorInfo>> List(const ClientCore& core, CallContext& call);
absl::Status Delete(const ClientCore& core, CallContext& call, const std::string& id_or_name);

struct Census {
  std::set<std::string> answered;  // Each one's ServerInfo::replica.
  int listed = 0;                  // How many replicas the target lists, or 0 if that is not known.
};

// Which replicas answer now. It is one attempt, with no retry.
absl::StatusOr<Census> FindReplicas(const ClientCore& core, CallContext& call);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_CALLS_OPERATIONS_H_
