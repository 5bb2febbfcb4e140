#ifndef WARPLINE_CLIENT_CLI_REMOTE_H_
#define WARPLINE_CLIENT_CLI_REMOTE_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "warpline/client.h"

namespace warpline::cli {

struct RemoteOptions {
  ClientOptions client;
  absl::Duration timeout = absl::InfiniteDuration();
};

// A server that has answered.
struct Remote {
  // If no server answers, the error says what to change.
  static absl::StatusOr<Remote> Connect(const RemoteOptions& options);

  // If there are no such weights, the error lists those there are.
  absl::StatusOr<TensorInfo> FindWeights(const std::string& id_or_name) const;

  // "cuda (NVIDIA H200)".
  std::string BackendText() const;

  Client client;
  CallOptions call;  // Has the whole command's deadline.
  ServerInfo server;
};

// "f16 [4096, 4096]".
std::string TypeAndShape(const TensorInfo& tensor);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_REMOTE_H_
