// What an operation is, what it takes from the RPC layer, and what it gives back. Every wire
// protocol speaks to the operations in the messages of the Run stream.
#ifndef WARPLINE_SERVER_OPS_OPERATION_H_
#define WARPLINE_SERVER_OPS_OPERATION_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "proto/codec.h"
#include "server/engine/job.h"
#include "server/ops/payload.h"
#include "server/store/catalog.h"
#include "server/store/screens.h"
#include "server/store/stream_weights.h"
#include "warpline/v1/warpline.pb.h"

namespace warpline::server {

class Upload;

struct Reply {
  v1::RunResponse message;
  Attachments attachments;
};

struct OpContext {
  Catalog& catalog;
  Screens& screens;
  StreamWeights& stream_weights;  // The Work's `finish` may use it too.
  const std::string& connection;
  const Payloads payloads;
  v1::Priority priority;  // As the request states it.
  // Admits the request, with this many bytes beyond its message. An operation that runs jobs calls
  // it once, after its checks and before it allocates.
  std::function<absl::Status(int64_t)> admit;
  // Sends a reply ahead of the last. May be kept, and called from a lane.
  std::function<void(Reply)> emit;

  // For a job on rows that begin at `first_row`. `weights` may be null.
  Priority PriorityOf(uint64_t first_row, const Weights* weights) const {
    const bool looks_whole = first_row == 0 && (weights == nullptr || !weights->one_off);
    const bool interactive =
        priority == v1::PRIORITY_UNSPECIFIED ? looks_whole : priority == v1::PRIORITY_INTERACTIVE;
    return interactive ? Priority::kInteractive : Priority::kBackground;
  }
};

// An accepted request. Its jobs run one after another; if all succeed, `finish` gives its last
// reply.
struct Work {
  using Finish = std::function<absl::StatusOr<Reply>(const v1::Timing&)>;

  Jobs jobs;
  Finish finish = [](const v1::Timing&) { return Reply(); };
  // Set when the request goes on in further messages, whose data this turns into more jobs.
  std::shared_ptr<Upload> upload;
};

// A model of the Open Inference Protocol, as a view of an operation. Its optional inputs and its
// parameters are the other fields of the operation's request message.
struct ModelView {
  const char* name;
  // The required inputs. In lower case, each is a field of the request message.
  std::vector<const char*> inputs;
  // The model is then called NAME.WEIGHTS, for each id or name in the store.
  bool takes_weights = false;
  // The type that its metadata gives for matrices, when no weights decide that.
  DType dtype = DType::kF32;
  // Whether its metadata lists the optional inputs. Load generators make up all that are listed.
  bool lists_options = true;
};

// An output of an operation's models.
struct OutputView {
  const char* name;
  // A field of the response message. "list.field" makes a matrix of that field of each list.
  const char* field;
  // The request's field that asks for it. For a matrix, that is also its width.
  const char* option = nullptr;
};

// One kind of request on a Run stream. ops/table.cc lists them.
struct Operation {
  const char* name;  // In metrics and the log. Operations may share one.
  v1::RunRequest::KindCase kind;
  // Checks a request, and turns it into jobs. Never blocks.
  absl::StatusOr<Work> (*plan)(const v1::RunRequest&, const OpContext&);
  // The method of WarplineService that carries just this request and its replies, if any.
  const char* rpc = nullptr;
  // Compares its kernels on a device with those of a reference, before the server serves.
  absl::Status (*self_check)(Stream& stream, Stream& reference) = nullptr;
  std::vector<ModelView> models;
  std::vector<OutputView> outputs;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_OPERATION_H_
