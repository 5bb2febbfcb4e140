#include "proto/grpc_bridge.h"
#include "server/ops/weights_messages.h"
#include "server/rpc/control_services.h"
#include "server/rpc/protocol.h"
#include "server/rpc/transport/grpc_call.h"
#include "warpline/v1/warpline.grpc.pb.h"

namespace warpline::server {
namespace {

using Api = v1::WarplineService;

class NativeService : public Api::Service {
 public:
  explicit NativeService(Services& services) : services_(services) {
    const auto& service = *v1::RunRequest::descriptor()->file()->service(0);
    for (int i = 0; i < service.method_count(); ++i) {
      if (NativeProtocol(absl::StrCat("/", service.full_name(), "/", service.method(i)->name()))) {
        MarkMethodGeneric(i);
      }
    }
  }

  grpc::Status ListTensors(grpc::ServerContext* context, const v1::ListTensorsRequest* /*request*/,
                           v1::ListTensorsResponse* response) override {
    for (const StoredWeights& stored : services_.catalog.store().List()) {
      v1::TensorInfo& info = *response->add_tensors();
      Describe(stored, info);
      info.set_age_seconds(Seconds(Clock::now() - stored.published).count());
      const Clock::time_point used = stored.weights->last_used();
      if (used != Clock::time_point()) info.set_idle_seconds(Seconds(Clock::now() - used).count());
    }
    return Record(*context, {kList});
  }

  grpc::Status DeleteTensor(grpc::ServerContext* context, const v1::DeleteTensorRequest* request,
                            v1::DeleteTensorResponse* /*response*/) override {
    const absl::Status status = services_.catalog.store().Delete(request->id());
    return Record(*context, {.operation = kDelete, .status = status, .weights = request->id()},
                  /*changed_store=*/true);
  }

  grpc::Status GetServerInfo(grpc::ServerContext* context,
                             const v1::GetServerInfoRequest* /*request*/,
                             v1::GetServerInfoResponse* response) override {
    response->set_version(WARPLINE_VERSION);
    response->set_backend(services_.backend.name());
    response->set_weights_bytes(services_.catalog.store().used());
    response->set_replica(services_.replica);
    for (const DeviceInfo& device : services_.backend.devices()) {
      v1::DeviceInfo& info = *response->add_devices();
      info.set_name(device.name);
      info.set_compute_capability(device.compute_capability);
      info.set_memory_bytes(device.memory_bytes);
      info.set_lanes(services_.lanes);
    }
    v1::ServerLimits& limits = *response->mutable_limits();
    limits.set_max_message_bytes(services_.limits.max_message_bytes);
    limits.set_max_rows(kMaxDimension);
    limits.set_max_columns(kMaxDimension);
    limits.set_max_request_bytes(services_.admitted.largest());
    limits.set_max_weights_bytes(services_.limits.max_weights_bytes);
    limits.set_stream_window_bytes(services_.limits.stream_window_bytes());
    if (services_.offers_regions)
      limits.set_max_shared_bytes(services_.regions.most_for_one_caller());
    return Record(*context, {kInfo});
  }

 private:
  grpc::Status Record(grpc::ServerContext& context, const Outcome& outcome,
                      bool changed_store = false) const {
    services_.Record(DescribeCall(context), outcome, changed_store);
    return ToGrpcStatus(outcome.status);
  }

  Services& services_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateNativeService(Services& services) {
  return std::make_unique<NativeService>(services);
}

}  // namespace warpline::server
