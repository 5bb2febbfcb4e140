// The methods of warpline.v1 that carry tensors.

#include "server/rpc/protocol.h"
#include "absl/strings/str_cat.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

class RunProtocol : public Protocol {
 public:
  Flow flow() const override { return Flow::kManyRequests; }

  absl::StatusOr<Request> Translate(const absl::Cord& message) override {
    Request request;
    WARPLINE_ASSIGN_OR_RETURN(request.attachments, Decode(message, request.message));
    request.label = absl::StrCat(request.message.tag());
    return request;
  }

  void Answer(Reply reply, Call::Hold hold, Call& call) override {
    call.Send(Encode(reply.message, reply.attachments), std::move(hold));
  }
};

// A method whose messages are one field of RunRequest and one of RunResponse.
template <Protocol::Flow kFlow, auto kRequestField, auto kResponseField>
class SingleProtocol : public Protocol {
 public:
  Flow flow() const override { return kFlow; }

  absl::StatusOr<Request> Translate(const absl::Cord& message) override {
    Request request;
    WARPLINE_ASSIGN_OR_RETURN(request.attachments,
                              Decode(message, *(request.message.*kRequestField)()));
    return request;
  }

  void Answer(Reply reply, Call::Hold hold, Call& call) override {
    if (!reply.message.has_error()) {
      call.Send(Encode((reply.message.*kResponseField)(), reply.attachments), std::move(hold));
    }
    if (reply.message.done()) call.Finish(StatusOf(reply));
  }
};

}  // namespace

std::unique_ptr<Protocol> NativeProtocol(const std::string& method) {
  using enum Protocol::Flow;
  using In = v1::RunRequest;
  using Out = v1::RunResponse;
  if (method == "/warpline.v1.WarplineService/Run") return std::make_unique<RunProtocol>();
  if (method == "/warpline.v1.WarplineService/Sample") {
    return std::make_unique<SingleProtocol<kOneRequest, &In::mutable_sample, &Out::sample>>();
  }
  if (method == "/warpline.v1.WarplineService/Gemm") {
    return std::make_unique<SingleProtocol<kOneRequest, &In::mutable_gemm, &Out::gemm>>();
  }
  if (method == "/warpline.v1.WarplineService/PutTensor") {
    return std::make_unique<SingleProtocol<kOneUpload, &In::mutable_put, &Out::put>>();
  }
  return nullptr;
}

}  // namespace warpline::server
