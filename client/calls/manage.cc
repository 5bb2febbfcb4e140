// The unary calls. Each attempt has a channel to itself, so that round_robin takes successive
// requests to each replica in turn.

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/time/clock.h"
#include "client/calls/operations.h"
#include "client/transport/exchange.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// Replicas connect one by one, so a full turn that finds no new one may have come too early. This
// many more requests are made before the count is trusted.
constexpr size_t kSpareQuestions = 8;

// A target that is written for several replicas also waits for them to connect.
absl::Duration TimeToConnect(const std::string& target) {
  const bool several = target.starts_with("dns:") || target.find(',') != std::string::npos;
  return absl::Milliseconds(several ? 250 : 0);
}

class Replicas {
 public:
  Replicas(const ClientCore& core, CallContext& call)
      : transport_(*core.transport), call_(call), channel_(transport_.NewChannel()) {}

  template <typename Response>
  absl::StatusOr<Response> AskNext(const char* method, const google::protobuf::Message& request) {
    WARPLINE_ASSIGN_OR_RETURN(const absl::Cord wire,
                              transport_.Unary(call_, channel_, method, Encode(request)));
    Response response;
    WARPLINE_RETURN_IF_ERROR(Decode(wire, response).status());
    return response;
  }

  absl::StatusOr<v1::GetServerInfoResponse> DescribeNext() {
    return AskNext<v1::GetServerInfoResponse>("GetServerInfo", v1::GetServerInfoRequest());
  }

  absl::StatusOr<size_t> Count(absl::Duration time_to_connect) {
    const absl::Time connected = absl::Now() + time_to_connect;
    std::set<std::string> seen;
    for (size_t repeats = 0; repeats <= kSpareQuestions + seen.size(); ++repeats) {
      WARPLINE_ASSIGN_OR_RETURN(const auto info, DescribeNext());
      const bool early = absl::Now() < connected;
      if (seen.insert(info.replica()).second || early) repeats = 0;
      if (early) call_.Sleep(absl::Milliseconds(10));
    }
    return seen.size();
  }

 private:
  Transport& transport_;
  CallContext& call_;
  Channel channel_;
};

absl::Status ForEachReplica(const ClientCore& core, CallContext& call,
                            absl::FunctionRef<absl::Status(Replicas&)> ask) {
  return core.Retry(call, [&]() -> absl::Status {
    Replicas replicas(core, call);
    WARPLINE_ASSIGN_OR_RETURN(const size_t count,
                              replicas.Count(TimeToConnect(core.options.target)));
    for (size_t i = 0; i < count; ++i) WARPLINE_RETURN_IF_ERROR(ask(replicas));
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<ServerInfo> Info(const ClientCore& core, CallContext& call) {
  v1::GetServerInfoResponse response;
  WARPLINE_RETURN_IF_ERROR(core.Retry(call, [&]() -> absl::Status {
    WARPLINE_ASSIGN_OR_RETURN(response, Replicas(core, call).DescribeNext());
    return absl::OkStatus();
  }));
  const v1::ServerLimits& limits = response.limits();
  ServerInfo info{.version = response.version(),
                  .backend = response.backend(),
                  .limits = {limits.max_message_bytes(), limits.max_rows(), limits.max_columns(),
                             limits.max_request_bytes(), limits.max_weights_bytes(),
                             limits.stream_window_bytes()},
                  .weights_bytes = response.weights_bytes(),
                  .replica = response.replica()};
  for (const v1::DeviceInfo& device : response.devices()) {
    info.devices.push_back(
        {device.name(), device.compute_capability(), device.memory_bytes(), device.lanes()});
  }
  return info;
}

absl::StatusOr<std::vector<TensorInfo>> List(const ClientCore& core, CallContext& call) {
  std::map<std::string, TensorInfo> by_id;
  WARPLINE_RETURN_IF_ERROR(ForEachReplica(core, call, [&](Replicas& replicas) -> absl::Status {
    WARPLINE_ASSIGN_OR_RETURN(const auto response, replicas.AskNext<v1::ListTensorsResponse>(
                                                       "ListTensors", v1::ListTensorsRequest()));
    for (const v1::TensorInfo& info : response.tensors()) {
      std::vector<std::string>& names =
          by_id.try_emplace(info.id(), FromProto(info)).first->second.names;
      for (const std::string& name : info.names()) {
        if (std::ranges::count(names, name) == 0) names.push_back(name);
      }
    }
    return absl::OkStatus();
  }));
  std::vector<TensorInfo> tensors;
  tensors.reserve(by_id.size());
  for (auto& [id, info] : by_id) tensors.push_back(std::move(info));
  return tensors;
}

absl::Status Delete(const ClientCore& core, CallContext& call, const std::string& id) {
  v1::DeleteTensorRequest request;
  request.set_id(id);
  bool deleted = false;
  absl::Status not_found;
  WARPLINE_RETURN_IF_ERROR(ForEachReplica(core, call, [&](Replicas& replicas) {
    absl::Status status =
        replicas.AskNext<v1::DeleteTensorResponse>("DeleteTensor", request).status();
    deleted |= status.ok();
    if (absl::IsNotFound(status)) not_found = std::exchange(status, absl::OkStatus());
    return status;
  }));
  return deleted ? absl::OkStatus() : not_found;
}

}  // namespace warpline::client
