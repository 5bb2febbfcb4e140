// ModelInfer and ModelStreamInfer.

#include "server/rpc/protocol.h"

#include <map>
#include <optional>

#include "server/base/errors.h"
#include "server/base/quote.h"
#include "server/rpc/inference/inputs.h"
#include "server/rpc/inference/outputs.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

// A request on its way to becoming a response.
struct Exchange {
  inference::ModelStreamInferResponse wrapper;
  Outputs outputs;
  Call::Hold hold;
  std::optional<absl::Status> status;  // Set with the last reply.
};

class Inference : public Protocol {
 public:
  Inference(Flow flow, const WeightStore& store) : flow_(flow), store_(store) {}

  Flow flow() const override { return flow_; }

  absl::StatusOr<Request> Translate(const absl::Cord& message) override {
    inference::ModelInferRequest infer;
    Request request;
    WARPLINE_ASSIGN_OR_RETURN(request.attachments, Decode(message, infer));
    if (infer.id().size() > kLongestId) return Invalid("id: is longer than ", kLongestId, " bytes");
    request.message.set_tag(++last_tag_);
    request.label = infer.id();
    Exchange& exchange = exchanges_[last_tag_];
    exchange.wrapper.mutable_infer_response()->set_id(infer.id());
    request.status = Prepare(infer, request, exchange);
    return request;
  }

  void Answer(Reply reply, Call::Hold hold, Call& call) override {
    Exchange& exchange = exchanges_[reply.message.tag()];
    exchange.hold = std::move(hold);
    if (!reply.message.has_error()) {
      exchange.outputs.Add(reply, *exchange.wrapper.mutable_infer_response());
    }
    if (reply.message.done()) exchange.status = StatusOf(reply);
    while (!exchanges_.empty() && exchanges_.begin()->second.status) {
      Send(exchanges_.begin()->second, call);
      exchanges_.erase(exchanges_.begin());
    }
  }

 private:
  static constexpr size_t kLongestId = 4096;

  absl::Status Prepare(const inference::ModelInferRequest& infer, Request& request,
                       Exchange& exchange) const {
    WARPLINE_ASSIGN_OR_RETURN(const Model model,
                              FindModel(infer.model_name(), infer.model_version(), store_));
    exchange.wrapper.mutable_infer_response()->set_model_name(model.name);
    exchange.wrapper.mutable_infer_response()->set_model_version(kModelVersion);
    WARPLINE_RETURN_IF_ERROR(TranslateInputs(model, infer, request));
    WARPLINE_ASSIGN_OR_RETURN(exchange.outputs, Outputs::Choose(model, infer, request.message));
    return absl::OkStatus();
  }

  void Send(Exchange& exchange, Call& call) const {
    const absl::Status& status = *exchange.status;
    inference::ModelInferResponse& response = *exchange.wrapper.mutable_infer_response();
    Attachments attachments;
    if (status.ok()) exchange.outputs.WriteTo(response, attachments);
    if (flow_ == Flow::kOneRequest) {
      if (status.ok()) call.Send(Encode(response, attachments), exchange.hold);
      return call.Finish(status);
    }
    // Each request has one response, so it is always the final one.
    (*response.mutable_parameters())["triton_final_response"].set_bool_param(true);
    // Triton's clients show a stream's errors as text alone, so the id goes into it.
    if (!status.ok()) {
      exchange.wrapper.set_error_message(
          absl::StrCat("request ", Quote(response.id()), ": ",
                       status.ToString(absl::StatusToStringMode::kWithNoExtraData)));
    }
    call.Send(Encode(exchange.wrapper, attachments), exchange.hold);
  }

  const Flow flow_;
  const WeightStore& store_;
  uint64_t last_tag_ = 0;
  std::map<uint64_t, Exchange> exchanges_;  // Answered in this order.
};

}  // namespace

std::unique_ptr<Protocol> InferenceProtocol(const std::string& method, const WeightStore& store) {
  if (method == "/inference.GRPCInferenceService/ModelInfer") {
    return std::make_unique<Inference>(Protocol::Flow::kOneRequest, store);
  }
  if (method == "/inference.GRPCInferenceService/ModelStreamInfer") {
    return std::make_unique<Inference>(Protocol::Flow::kManyRequests, store);
  }
  return nullptr;
}

}  // namespace warpline::server
