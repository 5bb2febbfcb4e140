#include "client/cli/remote.h"

#include <unistd.h>

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/cli/console.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::cli {

absl::StatusOr<Remote> Remote::Connect(const RemoteOptions& options) {
  const std::string& target = options.client.target;
  if (absl::StartsWith(target, "http://") || absl::StartsWith(target, "https://") ||
      !absl::StrContains(target, ':')) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the target is '", target, "'; expected HOST:PORT, such as 127.0.0.1:50051, or unix:PATH"));
  }
  const CallOptions call = {.deadline = absl::Now() + options.timeout};
  WARPLINE_ASSIGN_OR_RETURN(Client client, Client::Create(options.client));
  absl::StatusOr<ServerInfo> server = client.Info(call);
  if (server.ok()) return Remote{std::move(client), call, *std::move(server)};
  return absl::Status(
      server.status().code(),
      absl::StrCat(server.status().message(),
                   "\n  Start a server with `warpline-server`, or name another with --target or "
                   "WARPLINE_TARGET.\n  ",
                   options.client.tls
                       ? "Check that it uses TLS, that --tls-ca signed its certificate for this "
                         "name (or --tls-server-name), and whether it wants --tls-cert."
                       : "If it uses TLS, add --tls-ca, and --tls-cert and --tls-key if it "
                         "checks its clients."));
}

absl::StatusOr<Weights> Remote::Hold(const std::string& id_or_name) const {
  constexpr int kShown = 20;
  absl::StatusOr<Weights> held = client.Hold(id_or_name, call);
  if (!absl::IsNotFound(held.status())) return held;
  WARPLINE_ASSIGN_OR_RETURN(const std::vector<TensorInfo> resident, client.List(call));
  std::string message = absl::StrCat("the server has no weights '", id_or_name, "'. ");
  absl::StrAppend(
      &message,
      access(id_or_name.c_str(), F_OK) == 0 ? "That is a path: upload it" : "Upload weights",
      " with `warpline put PATH`, which prints the id to use.", resident.empty() ? "" : " It has:");
  int seen = 0;
  for (const TensorInfo& tensor : resident) {
    if (++seen > kShown) continue;
    absl::StrAppend(&message, "\n  ", tensor.id, "  ", TypeAndShape(tensor), "  ",
                    absl::StrJoin(tensor.names, ","));
  }
  if (seen > kShown) absl::StrAppend(&message, "\n  and more: see `warpline list`");
  return absl::NotFoundError(message);
}

absl::Status Remote::WithWeights(const std::string& id_or_name, Command command) const {
  constexpr int kMaxStarts = 4;
  for (int start = 1;; ++start) {
    WARPLINE_ASSIGN_OR_RETURN(const Weights weights, Hold(id_or_name));
    if (weights.id() != id_or_name) {
      Note(absl::StrCat("using weights ", weights.id(), " for '", id_or_name, "'"));
    }
    bool exposed = false;
    absl::Status status = command(weights, exposed);
    // A file that is missing gives NOT_FOUND too, so ask whether the weights are what is gone.
    if (!absl::IsNotFound(status) || !absl::IsNotFound(client.Hold(weights.id(), call).status())) {
      return status;
    }
    const std::string lost =
        absl::StrCat("every replica that had weights ", weights.id(), " is gone");
    if (exposed || start == kMaxStarts)
      return absl::NotFoundError(lost + "; run the command again");
    Note(lost + "; starting again");
  }
}

std::string Remote::BackendText() const {
  const auto name = [](std::string* out, const DeviceInfo& device) { *out += device.name; };
  return absl::StrCat(server.backend, " (", absl::StrJoin(server.devices, ", ", name), ")");
}

std::string StepsText(const TensorInfo& tensor) {
  std::vector<std::string> steps;
  if (tensor.has_bias) steps.emplace_back("bias");
  if (tensor.scale) steps.push_back(absl::StrCat("scale ", *tensor.scale));
  if (tensor.soft_cap) steps.push_back(absl::StrCat("soft cap ", *tensor.soft_cap));
  return absl::StrJoin(steps, ", ");
}

std::string TypeAndShape(const TensorInfo& tensor) {
  return absl::StrCat(DTypeName(tensor.dtype), " ", ShapeText({tensor.rows, tensor.columns}));
}

}  // namespace warpline::cli
