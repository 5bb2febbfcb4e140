// The methods of warpline.v1 that carry tensors.

#include "server/rpc/protocol.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/ops/table.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

class RunProtocol : public Protocol {
 public:
  Flow flow() const override { return Flow::kManyRequests; }
  bool has_bundles() const override { return true; }

  absl::StatusOr<Request> Translate(const absl::Cord& message) override {
    Request request;
    WARPLINE_ASSIGN_OR_RETURN(request.attachments, Decode(message, request.message));
    if (request.message.bundle_size() > 0) return NotAPlainBundle();
    request.label = absl::StrCat(request.message.tag());
    return request;
  }

  void Answer(Reply reply, Call::Hold hold, Call& call) override {
    call.Send(Encode(reply.message, reply.attachments), std::move(hold));
  }
};

// An operation's own method, whose messages are one field of RunRequest and one of RunResponse.
class OperationProtocol : public Protocol {
 public:
  explicit OperationProtocol(const Operation& operation) : operation_(operation) {}

  Flow flow() const override {
    return operation_.kind == v1::RunRequest::kPut ? Flow::kOneUpload : Flow::kOneRequest;
  }

  absl::StatusOr<Request> Translate(const absl::Cord& message) override {
    Request request;
    WARPLINE_ASSIGN_OR_RETURN(request.attachments,
                              Decode(message, *v1::RunRequest::GetReflection()->MutableMessage(
                                                  &request.message, &RequestField(operation_))));
    return request;
  }

  void Answer(Reply reply, Call::Hold hold, Call& call) override {
    if (!reply.message.has_error()) {
      const auto& response =
          v1::RunResponse::GetReflection()->GetMessage(reply.message, &ResponseField(operation_));
      call.Send(Encode(response, reply.attachments), std::move(hold));
    }
    if (reply.message.done()) call.Finish(StatusOf(reply));
  }

 private:
  const Operation& operation_;
};

}  // namespace

std::unique_ptr<Protocol> NativeProtocol(absl::string_view method) {
  if (!absl::ConsumePrefix(&method, "/warpline.v1.WarplineService/")) return nullptr;
  if (method == "Run") return std::make_unique<RunProtocol>();
  for (const Operation& operation : Operations()) {
    if (operation.rpc != nullptr && method == operation.rpc) {
      return std::make_unique<OperationProtocol>(operation);
    }
  }
  return nullptr;
}

}  // namespace warpline::server
