#ifndef WARPLINE_SERVER_RPC_PROTOCOL_H_
#define WARPLINE_SERVER_RPC_PROTOCOL_H_

#include <memory>
#include <string>

#include "server/ops/operation.h"
#include "server/rpc/call.h"
#include "server/store/weight_store.h"

namespace warpline::server {

struct Request {
  v1::RunRequest message;
  Attachments attachments;
  std::string label;  // What the caller knows it by, for the log.
  int64_t wire_bytes = 0;
  bool bundled = false;  // Whether it came in a bundle.
  absl::Status status;   // Set to fail this request alone.
};

// Translates one call's messages to and from those of the Run stream.
class Protocol {
 public:
  enum class Flow {
    kOneRequest,
    kOneUpload,  // Complete only when the input ends.
    kManyRequests,
  };

  virtual ~Protocol() = default;

  virtual Flow flow() const = 0;

  // Whether its messages are RunRequests, which can be bundles.
  virtual bool has_bundles() const { return false; }

  // An error ends the call.
  virtual absl::StatusOr<Request> Translate(const absl::Cord& message) = 0;

  // Unless the flow is kManyRequests, the last reply also finishes the call.
  virtual void Answer(Reply reply, Call::Hold hold, Call& call) = 0;
};

Reply ErrorReply(const absl::Status& status);
// The reply's error, or OK.
absl::Status StatusOf(const Reply& reply);

// The fields of RunRequest and RunResponse that an operation with an RPC or models uses.
const google::protobuf::FieldDescriptor& RequestField(const Operation& operation);
const google::protobuf::FieldDescriptor& ResponseField(const Operation& operation);

// Each is null for a method that is not its own.
std::unique_ptr<Protocol> NativeProtocol(absl::string_view method);
std::unique_ptr<Protocol> InferenceProtocol(const std::string& method, const WeightStore& store);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_PROTOCOL_H_
