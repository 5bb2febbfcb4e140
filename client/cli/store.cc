// The commands about a server and its resident weights.
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/matrix_file.h"
#include "tensor/status_macros.h"

namespace warpline::cli {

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
    absl::PrintF("%s\t%s\t%s\t%s\n", tensor.id, TypeAndShape(tensor),
                 BytesText(tensor.rows * tensor.columns * ElementBytes(tensor.dtype)),
                 absl::StrJoin(tensor.names, ","));
  }
  return absl::OkStatus();
}

absl::Status Delete(const RemoteOptions& options, const std::string& id) {
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  return remote.client.Delete(id, remote.call);
}

absl::Status Put(const RemoteOptions& options, const PutFlags& flags) {
  WARPLINE_ASSIGN_OR_RETURN(const auto file, OpenFloats(flags.file));
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  const DType dtype = flags.dtype.value_or(IsHalf(file->dtype()) ? file->dtype() : DType::kF16);
  WARPLINE_ASSIGN_OR_RETURN(MatrixReader reader,
                            ReadAs(remote, file, dtype, MustSurvive::kTheMatrix));
  std::optional<Progress> progress;
  progress.emplace("put", reader.rows, reader.columns * ElementBytes(dtype));
  reader.read = [&progress, read = reader.read](int64_t first, int64_t count, void* out) {
    progress->Advance(count);
    return read(first, count, out);
  };
  WARPLINE_ASSIGN_OR_RETURN(const Weights weights, remote.client.Put(reader, dtype, remote.call));
  progress.reset();
  absl::PrintF("%s\n", weights.id());
  return absl::OkStatus();
}

}  // namespace warpline::cli
