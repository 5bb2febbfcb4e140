// The unary calls. Each attempt has a channel to itself, so that round_robin takes successive
// requests to each replica in turn.

#include <algorithm>
#include <climits>
#include <map>
#include <set>
#include <utility>

#include "client/calls/operations.h"
#include "client/transport/exchange.h"
#include "client/transport/target.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// Replicas connect one by one, so a full turn that finds no new one may have come too early. This
// many more requests are made before the count is trusted.
constexpr size_t kSpareQuestions = 8;

// How long to wait for addresses that are still connecting. A paused replica never finishes that.
constexpr absl::Duration kTimeToConnect = absl::Seconds(1);
constexpr absl::Duration kTimeToLookUp = absl::Milliseconds(500);

class Replicas {
 public:
  Replicas(const ClientCore& core, CallContext& call)
      : target_(core.options.target),
        transport_(*core.transport),
        call_(call),
        channel_(transport_.NewChannel()) {}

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

  absl::StatusOr<Census> Find() {
    const int listed = CountListed(target_, std::min(call_.deadline(), Now() + kTimeToLookUp));
    const absl::Time connected =
        NamesSeveral(target_) ? Now() + kTimeToConnect : absl::InfinitePast();
    std::set<std::string> seen;
    for (size_t repeats = 0; repeats <= kSpareQuestions + seen.size(); ++repeats) {
      WARPLINE_ASSIGN_OR_RETURN(const auto info, DescribeNext());
      const bool is_new = seen.insert(info.replica()).second;
      // An address that refuses has no socket, and a replica with two addresses has two.
      const int expected = std::min(channel_->sockets->Count(), listed > 0 ? listed : INT_MAX);
      const bool early = std::ssize(seen) < expected && Now() < connected;
      if (is_new || early) repeats = 0;
      if (early && !is_new) call_.Sleep(absl::Milliseconds(10));
    }
    return Census{std::move(seen), listed};
  }

 private:
  const std::string& target_;
  Transport& transport_;
  CallContext& call_;
  Channel channel_;
};

absl::Status ForEachReplica(const ClientCore& core, CallContext& call,
                            absl::FunctionRef<absl::Status(Replicas&)> ask) {
  return core.Retry(call, [&]() -> absl::Status {
    Replicas replicas(core, call);
    WARPLINE_ASSIGN_OR_RETURN(const Census found, replicas.Find());
    for (size_t i = 0; i < found.answered.size(); ++i) WARPLINE_RETURN_IF_ERROR(ask(replicas));
    return absl::OkStatus();
  });
}

// Adds what another replica says of the same weights.
void Merge(const TensorInfo& other, TensorInfo& into) {
  for (const std::string& name : other.names) {
    if (std::ranges::count(into.names, name) == 0) into.names.push_back(name);
  }
  std::ranges::sort(into.names);
  into.preloaded |= other.preloaded;
  into.age_seconds = std::max(into.age_seconds, other.age_seconds);
  if (other.idle_seconds && (!into.idle_seconds || other.idle_seconds < into.idle_seconds)) {
    into.idle_seconds = other.idle_seconds;
  }
}

}  // namespace

absl::StatusOr<Census> FindReplicas(const ClientCore& core, CallContext& call) {
  return Replicas(core, call).Find();
}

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
                             limits.stream_window_bytes(), limits.max_shared_bytes()},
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
      const TensorInfo here = FromProto(info);
      Merge(here, by_id.try_emplace(here.id, here).first->second);
    }
    return absl::OkStatus();
  }));
  std::vector<TensorInfo> tensors;
  tensors.reserve(by_id.size());
  for (auto& [id, info] : by_id) tensors.push_back(std::move(info));
  return tensors;
}

absl::Status Delete(const ClientCore& core, CallContext& call, const std::string& id_or_name) {
  v1::DeleteTensorRequest request;
  request.set_id(id_or_name);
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
