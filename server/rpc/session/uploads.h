#ifndef WARPLINE_SERVER_RPC_SESSION_UPLOADS_H_
#define WARPLINE_SERVER_RPC_SESSION_UPLOADS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>

#include "absl/functional/function_ref.h"
#include "server/ops/upload.h"
#include "server/rpc/session/admission.h"
#include "server/rpc/session/open_request.h"
#include "server/rpc/session/silence.h"

namespace warpline::server {

absl::Status UploadStalled();

// The `put` requests of one call, which are the only ones that span several messages. For the
// call's tasks alone. Any method but the first two may end requests.
class Uploads {
 public:
  Uploads(Admission& admission, Protocol::Flow flow) : admission_(admission), flow_(flow) {}

  bool Has(uint64_t tag) const { return open_.contains(tag); }

  // Whether this is a piece of an upload that has already had its reply, and so is to be dropped.
  bool IsLeftover(const v1::RunRequest& run) const;

  // For an upload's first message, and for each later one.
  void Begin(OpenRequest& open, std::shared_ptr<Upload> upload, const Request& request);
  void Continue(const Request& request);

  // For every `put` request that ends, whether or not it began.
  void Forget(uint64_t tag, bool failed);

  void OnEndOfInput();
  void FailAll(const absl::Status& error);
  void FailOverdue(Clock::time_point now, const SilenceTimer& silence);

 private:
  struct Incoming {
    OpenRequest& request;
    std::shared_ptr<Upload> upload;
  };

  void AddPiece(const Incoming& incoming, const Request& request);
  absl::Status Append(const Incoming& incoming, const Request& request);
  void ForEach(absl::FunctionRef<void(const Incoming&)> visit);

  Admission& admission_;
  const Protocol::Flow flow_;
  std::map<uint64_t, Incoming> open_;  // By tag.
  std::set<uint64_t> failed_tags_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_SESSION_UPLOADS_H_
