#include "server/rpc/health.h"

#include <optional>

#include "grpc/health/v1/health.grpc.pb.h"
#include "proto/codec.h"
#include "server/base/errors.h"
#include "server/base/quote.h"

namespace warpline::server {
namespace {

using grpc::health::v1::Health;
using Response = grpc::health::v1::HealthCheckResponse;

class HealthCheck : public Call::Handler {
 public:
  HealthCheck(const Services& services, Call& call, bool watch)
      : services_(services), call_(call), watch_(watch) {}

  // So that a check never queues behind large requests for its turn to be read.
  bool streams_input() const override { return true; }

  void OnMessage(const absl::Cord& message) override {
    grpc::health::v1::HealthCheckRequest request;
    if (const auto decoded = Decode(message, request); !decoded.ok()) {
      return call_.Finish(decoded.status());
    }
    if (known_)
      return call_.Finish(absl::InvalidArgumentError("a health check has one request message"));
    const std::string& name = request.service();
    known_ = name.empty() || name == "warpline.v1.WarplineService" ||
             name == "inference.GRPCInferenceService";
    if (!watch_ && !*known_) {
      return call_.Finish(absl::NotFoundError("service: there is no " + Quote(name)));
    }
    Report();
    if (!watch_) return call_.Finish(absl::OkStatus());
    not_idle_ = call_.Charge(1, {});
    if (services_.draining) OnDrain(Stopping());
  }

  void OnEndOfInput() override {
    if (!known_)
      call_.Finish(absl::InvalidArgumentError("the call ended without a request message"));
  }

  void OnClosed(bool /*cut_short*/) override { not_idle_ = {}; }
  void OnTick(const Call::Tick& /*tick*/) override { Report(); }

  void OnDrain(const absl::Status& reason) override {
    Report();
    call_.Finish(reason);
  }

 private:
  void Report() {
    if (!known_) return;
    Response response;
    response.set_status(services_.ready ? Response::SERVING : Response::NOT_SERVING);
    if (!*known_) response.set_status(Response::SERVICE_UNKNOWN);
    if (response.status() == reported_) return;
    reported_ = response.status();
    call_.Send(Encode(response), {});
  }

  const Services& services_;
  Call& call_;
  const bool watch_;
  std::optional<bool> known_;  // Whether the service asked about is one of ours.
  Response::ServingStatus reported_ = Response::UNKNOWN;
  Call::Hold not_idle_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateHealthService() {
  return std::make_unique<
      Health::WithGenericMethod_Check<Health::WithGenericMethod_Watch<Health::Service>>>();
}

std::unique_ptr<Call::Handler> HealthHandler(const std::string& method, const Services& services,
                                             Call& call) {
  const bool watch = method == "/grpc.health.v1.Health/Watch";
  if (!watch && method != "/grpc.health.v1.Health/Check") return nullptr;
  return std::make_unique<HealthCheck>(services, call, watch);
}

}  // namespace warpline::server
