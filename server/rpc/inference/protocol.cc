// ModelInfer and ModelStreamInfer.

#include "server/rpc/protocol.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "server/base/quote.h"
#include "server/ops/operand.h"
#include "server/rpc/inference/inputs.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

constexpr int kBadRowsNamed = 100;

struct Output {
  std::string datatype;
  std::vector<int64_t> shape;
  absl::Cord data;
};

// A request on its way to becoming a response.
struct Exchange {
  inference::ModelStreamInferResponse wrapper;
  std::vector<std::string> wanted;
  int64_t top_count = 0;
  std::map<std::string, Output> outputs;
  Call::Hold hold;
  std::optional<absl::Status> status;  // Set with the last reply.
};

template <typename Values>
Output MakeOutput(const char* datatype, std::vector<int64_t> shape, const Values& values) {
  return {datatype, std::move(shape),
          absl::Cord({reinterpret_cast<const char*>(values.data()),
                      values.size() * sizeof(*values.data())})};
}

void AddSamples(const v1::SampleResponse& sample, Exchange& exchange) {
  const std::vector<uint64_t> seed(sample.has_seed() ? 1 : 0, sample.seed());
  const int64_t top_rows = sample.top_logprobs_size();
  const int64_t width = exchange.top_count;
  std::vector<int32_t> tokens(top_rows * width, -1);
  std::vector<float> logprobs(tokens.size(), -INFINITY);
  for (int row = 0; row < top_rows; ++row) {
    std::ranges::copy(sample.top_logprobs(row).tokens(), tokens.begin() + row * width);
    std::ranges::copy(sample.top_logprobs(row).logprobs(), logprobs.begin() + row * width);
  }
  exchange.outputs = {{"samples", MakeOutput("INT64", {sample.tokens_size()}, sample.tokens())},
                      {"seed", MakeOutput("UINT64", {std::ssize(seed)}, seed)},
                      {"logprobs", MakeOutput("FP32", {sample.logprobs_size()}, sample.logprobs())},
                      {"top_tokens", MakeOutput("INT32", {top_rows, width}, tokens)},
                      {"top_logprobs", MakeOutput("FP32", {top_rows, width}, logprobs)}};
  auto& parameters = *exchange.wrapper.mutable_infer_response()->mutable_parameters();
  for (int i = 0; i < std::min(sample.bad_rows_size(), kBadRowsNamed); ++i) {
    absl::StrAppend(parameters["bad_rows"].mutable_string_param(), "row ", sample.bad_rows(i).row(),
                    " ", sample.bad_rows(i).reason(), "\n");
  }
}

void AddRange(const v1::Tensor& range, const Attachments& attachments, Output& c) {
  c.datatype = DatatypeName(static_cast<DType>(range.dtype()));
  c.shape = {range.shape(0) + (c.shape.empty() ? 0 : c.shape[0]), range.shape(1)};
  c.data.Append(attachments.Get(range.data()));
}

absl::Status ChooseOutputs(const Model& model, const inference::ModelInferRequest& infer,
                           const v1::SampleRequest& sample, std::vector<std::string>& wanted) {
  for (const auto& output : infer.outputs()) {
    if (std::ranges::count(model.outputs, output.name(), &TensorSpec::name) == 0) {
      return Invalid("outputs: the model has no output ", Quote(output.name()));
    }
    if (std::ranges::count(wanted, output.name()) > 0) {
      return Invalid(output.name(), ": asked for twice");
    }
    if (output.parameters().contains("shared_memory_region") ||
        output.parameters().contains("classification")) {
      return Invalid(output.name(), ": shared memory and classification are not supported");
    }
    wanted.push_back(output.name());
  }
  if (!wanted.empty()) return absl::OkStatus();
  wanted.push_back(model.outputs.front().name);
  if (model.samples && sample.row_seeds().empty()) wanted.emplace_back("seed");
  if (sample.has_logprobs()) wanted.emplace_back("logprobs");
  if (sample.logprobs() > 0) wanted.insert(wanted.end(), {"top_tokens", "top_logprobs"});
  return absl::OkStatus();
}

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
    if (reply.message.has_sample()) AddSamples(reply.message.sample(), exchange);
    if (reply.message.has_gemm()) {
      AddRange(reply.message.gemm().c(), reply.attachments, exchange.outputs["C"]);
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
    exchange.top_count = request.message.sample().logprobs();
    return ChooseOutputs(model, infer, request.message.sample(), exchange.wanted);
  }

  void Send(Exchange& exchange, Call& call) const {
    const absl::Status& status = *exchange.status;
    inference::ModelInferResponse& response = *exchange.wrapper.mutable_infer_response();
    Attachments attachments;
    if (!status.ok()) exchange.wanted.clear();
    for (const std::string& name : exchange.wanted) {
      const Output& output = exchange.outputs.at(name);
      auto& tensor = *response.add_outputs();
      tensor.set_name(name);
      tensor.set_datatype(output.datatype);
      tensor.mutable_shape()->Add(output.shape.begin(), output.shape.end());
      response.add_raw_output_contents(attachments.Add(output.data));
    }
    if (flow_ == Flow::kOneRequest) {
      if (status.ok()) call.Send(Encode(response, attachments), exchange.hold);
      return call.Finish(status);
    }
    // Triton's clients show a stream's errors as text alone, so the id goes into it.
    if (!status.ok()) {
      exchange.wrapper.set_error_message(
          absl::StrCat("request ", Quote(response.id()), ": ", status.ToString()));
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
