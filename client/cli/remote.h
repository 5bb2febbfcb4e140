#ifndef WARPLINE_CLIENT_CLI_REMOTE_H_
#define WARPLINE_CLIENT_CLI_REMOTE_H_

#include <string>

#include "absl/functional/function_ref.h"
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

  // Holds one version of the weights. If no replica has them, the error lists those there are.
  absl::StatusOr<Weights> Hold(const std::string& id_or_name) const;

  // Runs a command with one version of the weights, and says which if they were given by name. If
  // every replica with that version is lost, the command starts again, unless it has set `exposed`
  // to say that some of its output is out.
  using Command = absl::FunctionRef<absl::Status(const Weights& weights, bool& exposed)>;
  absl::Status WithWeights(const std::string& id_or_name, Command command) const;

  // "cuda (NVIDIA H200)".
  std::string BackendText() const;

  Client client;
  CallOptions call;  // Has the whole command's deadline.
  ServerInfo server;
};

// "bias, scale 0.0625, soft cap 30", or "" for a plain matrix.
std::string StepsText(const TensorInfo& tensor);

// "f16 [4096, 4096]".
std::string TypeAndShape(const TensorInfo& tensor);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_REMOTE_H_
