// The commands about a server and its resident weights.
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/matrix_file.h"
#include "client/weights/head_file.h"
#include "tensor/file/checkpoint.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

absl::StatusOr<client::HeadFile> OpenWithSteps(const PutFlags& flags) {
  PutOptions put = {.name = flags.name, .scale = flags.scale, .soft_cap = flags.soft_cap};
  WARPLINE_ASSIGN_OR_RETURN(client::HeadFile head, client::HeadFile::Open(flags.path, put));
  if (flags.bias.empty()) return head;
  // Only now is the bias's length known. Opening again finds out whether the head has its own.
  WARPLINE_ASSIGN_OR_RETURN(const auto bias, OpenTensor(flags.bias));
  WARPLINE_ASSIGN_OR_RETURN(put.bias, client::ReadBias(*bias, head.matrix->rows()));
  return client::HeadFile::Open(flags.path, std::move(put));
}

void NoteNamesThatDiffer(const std::vector<TensorInfo>& resident) {
  std::map<std::string, int> versions;
  for (const TensorInfo& tensor : resident) {
    for (const std::string& name : tensor.names) ++versions[name];
  }
  for (const auto& [name, count] : versions) {
    if (count > 1) Note(absl::StrCat("the replicas have ", count, " versions of '", name, "'"));
  }
}

}  // namespace

absl::Status Info(const RemoteOptions& options) {
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  const ServerInfo& server = remote.server;
  const auto line = [](const char* name, const std::string& value) {
    absl::PrintF("%-9s %s\n", name, value);
  };
  line("target", options.client.target);
  line("version", server.version);
  line("replica", server.replica);
  line("backend", server.backend);
  for (const DeviceInfo& device : server.devices) {
    const std::string& capability = device.compute_capability;
    line("device", absl::StrFormat("%s%s, %s, lanes: %d", device.name,
                                   capability.empty() ? "" : ", compute capability " + capability,
                                   BytesText(device.memory_bytes), device.lanes));
  }
  const ServerLimits& limits = server.limits;
  line("weights", BytesText(server.weights_bytes) + " of " + BytesText(limits.max_weights_bytes));
  line("limits",
       absl::StrFormat("%s a message, %s a request, %d rows, %d columns",
                       BytesText(limits.max_message_bytes), BytesText(limits.max_request_bytes),
                       limits.max_rows, limits.max_columns));
  return absl::OkStatus();
}

absl::Status List(const RemoteOptions& options) {
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  WARPLINE_ASSIGN_OR_RETURN(const auto resident, remote.client.List(remote.call));
  if (resident.empty()) Note("the server has no weights");
  for (const TensorInfo& tensor : resident) {
    absl::PrintF(
        "%s\t%s\t%s\t%s\tage %s\t%s\t%s\n", tensor.id, TypeAndShape(tensor),
        BytesText(tensor.rows * tensor.columns * ElementBytes(tensor.dtype)),
        absl::StrJoin(tensor.names, ","), SecondsText(tensor.age_seconds),
        tensor.idle_seconds ? "used " + SecondsText(*tensor.idle_seconds) + " ago" : "never used",
        StepsText(tensor));
  }
  NoteNamesThatDiffer(resident);
  return absl::OkStatus();
}

absl::Status Delete(const RemoteOptions& options, const std::string& id_or_name) {
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  return remote.client.Delete(id_or_name, remote.call);
}

absl::Status Put(const RemoteOptions& options, const PutFlags& flags) {
  WARPLINE_ASSIGN_OR_RETURN(const client::HeadFile head, OpenWithSteps(flags));
  const std::shared_ptr<const TensorFile>& file = head.matrix;
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  const DType dtype = flags.dtype.value_or(IsHalf(file->dtype()) ? file->dtype() : DType::kF16);
  WARPLINE_ASSIGN_OR_RETURN(MatrixReader reader,
                            ReadAs(remote, file, dtype, MustSurvive::kTheMatrix));
  std::optional<Progress> progress;
  progress.emplace("put", reader.rows, reader.columns * ElementBytes(dtype));
  reader.read = [&progress, read = reader.read](int64_t first, int64_t count, void* out) {
    progress->Reach(first + count);
    return read(first, count, out);
  };
  WARPLINE_ASSIGN_OR_RETURN(const Weights weights,
                            remote.client.Put(reader, head.put, remote.call));
  progress.reset();
  if (file->spec() != flags.path) {
    const std::string steps = StepsText(weights.info());
    Note(absl::StrCat("put ", file->spec(), ", ", TypeAndShape(weights.info()),
                      steps.empty() ? "" : ", with ", steps));
  }
  if (const int missed = weights.info().missed_replicas; missed > 0) {
    Note(absl::StrCat(missed,
                      " of the target's replicas did not answer. One that comes back may "
                      "serve an older '",
                      flags.name, "' until you put it again"));
  }
  absl::PrintF("%s\n", weights.id());
  return absl::OkStatus();
}

}  // namespace warpline::cli
