#include <tuple>

#include "inference/inference.grpc.pb.h"
#include "proto/grpc_bridge.h"
#include "server/rpc/control_services.h"
#include "server/rpc/inference/models.h"

namespace warpline::server {
namespace {

using Api = inference::GRPCInferenceService;

constexpr char kPlatform[] = "warpline";

void Describe(const TensorSpec& spec, inference::ModelMetadataResponse::TensorMetadata& out) {
  out.set_name(spec.name);
  out.set_datatype(spec.datatype);
  out.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
}

template <typename InputOrOutput>
InputOrOutput& Configure(const TensorSpec& spec, InputOrOutput& out) {
  inference::DataType type = inference::TYPE_INVALID;
  std::ignore = inference::DataType_Parse("TYPE_" + spec.datatype, &type);
  out.set_name(spec.name);
  out.set_data_type(type);
  out.mutable_dims()->Add(spec.shape.begin(), spec.shape.end());
  return out;
}

class InferenceService : public Api::WithGenericMethod_ModelInfer<
                             Api::WithGenericMethod_ModelStreamInfer<Api::Service>> {
 public:
  explicit InferenceService(Services& services) : services_(services) {}

  grpc::Status ServerLive(grpc::ServerContext*, const inference::ServerLiveRequest*,
                          inference::ServerLiveResponse* response) override {
    response->set_live(true);
    return grpc::Status::OK;
  }

  grpc::Status ServerReady(grpc::ServerContext*, const inference::ServerReadyRequest*,
                           inference::ServerReadyResponse* response) override {
    response->set_ready(services_.ready);
    return grpc::Status::OK;
  }

  grpc::Status ServerMetadata(grpc::ServerContext*, const inference::ServerMetadataRequest*,
                              inference::ServerMetadataResponse* response) override {
    response->set_name(kPlatform);
    response->set_version(WARPLINE_VERSION);
    response->add_extensions("model_configuration");
    return grpc::Status::OK;
  }

  grpc::Status ModelReady(grpc::ServerContext*, const inference::ModelReadyRequest* request,
                          inference::ModelReadyResponse* response) override {
    response->set_ready(services_.ready && Find(*request).ok());
    return grpc::Status::OK;
  }

  grpc::Status ModelMetadata(grpc::ServerContext*, const inference::ModelMetadataRequest* request,
                             inference::ModelMetadataResponse* response) override {
    const absl::StatusOr<Model> model = Find(*request);
    if (!model.ok()) return ToGrpcStatus(model.status());
    response->set_name(model->name);
    response->add_versions(kModelVersion);
    response->set_platform(kPlatform);
    for (const TensorSpec& spec : model->Inputs()) Describe(spec, *response->add_inputs());
    for (const TensorSpec& spec : model->Outputs()) Describe(spec, *response->add_outputs());
    return grpc::Status::OK;
  }

  grpc::Status ModelConfig(grpc::ServerContext*, const inference::ModelConfigRequest* request,
                           inference::ModelConfigResponse* response) override {
    const absl::StatusOr<Model> model = Find(*request);
    if (!model.ok()) return ToGrpcStatus(model.status());
    inference::ModelConfig& config = *response->mutable_config();
    config.set_name(model->name);
    config.set_platform(kPlatform);
    for (const TensorSpec& spec : model->Inputs()) {
      Configure(spec, *config.add_input()).set_optional(spec.optional);
    }
    for (const TensorSpec& spec : model->Outputs()) Configure(spec, *config.add_output());
    return grpc::Status::OK;
  }

 private:
  template <typename Request>
  absl::StatusOr<Model> Find(const Request& request) const {
    return FindModel(request.name(), request.version(), services_.catalog.store());
  }

  Services& services_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateInferenceService(Services& services) {
  return std::make_unique<InferenceService>(services);
}

}  // namespace warpline::server
