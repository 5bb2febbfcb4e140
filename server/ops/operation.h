// What an operation takes from the RPC layer and gives back. Every wire protocol speaks to the
// operations in the messages of the Run stream.
#ifndef WARPLINE_SERVER_OPS_OPERATION_H_
#define WARPLINE_SERVER_OPS_OPERATION_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "proto/codec.h"
#include "server/engine/job.h"
#include "warpline/v1/warpline.pb.h"

namespace warpline::server {

class Catalog;

struct Reply {
  v1::RunResponse message;
  Attachments attachments;
};

struct OpContext {
  Catalog& catalog;
  const std::string& connection;
  const Attachments& attachments;
  // Admits the request, with this many bytes beyond its message. An operation calls it once, after
  // its checks and before it allocates.
  std::function<absl::Status(int64_t)> admit;
  // Sends a reply ahead of the last. May be kept, and called from a lane.
  std::function<void(Reply)> emit;
};

// An accepted request. Its jobs run one after another; if all succeed, `finish` gives its last
// reply.
struct Work {
  std::vector<std::shared_ptr<Job>> jobs;
  std::function<absl::StatusOr<Reply>()> finish;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_OPERATION_H_
