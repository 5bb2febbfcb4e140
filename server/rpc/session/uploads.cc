#include "server/rpc/session/uploads.h"

#include <utility>

#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

// Past this many, the lowest tag is forgotten, and each of its remaining pieces gets an error.
constexpr size_t kFailedTagsKept = 16384;

}  // namespace

absl::Status UploadStalled() {
  return absl::DeadlineExceededError("the upload's next piece did not come within --stall-timeout");
}

bool Uploads::IsLeftover(const v1::RunRequest& run) const {
  return flow_ == Protocol::Flow::kManyRequests && run.has_put() && !run.put().has_header() &&
         (run.put().data().empty() || failed_tags_.contains(run.tag()));
}

void Uploads::Begin(OpenRequest& open, std::shared_ptr<Upload> upload, const Request& request) {
  absl::StatusOr<Call::Hold> hold = admission_.AdmitOutsideWindow();
  if (!hold.ok()) return open.Fail(hold.status());
  open.hold = *std::move(hold);
  AddPiece(open_.emplace(open.tag(), Incoming{open, std::move(upload)}).first->second, request);
}

void Uploads::Continue(const Request& request) {
  const Incoming& incoming = open_.at(request.message.tag());
  if (request.message.put().has_header()) {
    return incoming.request.Fail(Invalid("header: belongs in an upload's first message only"));
  }
  AddPiece(incoming, request);
}

void Uploads::Forget(uint64_t tag, bool failed) {
  open_.erase(tag);
  failed_tags_.erase(tag);
  if (!failed) return;
  if (failed_tags_.size() == kFailedTagsKept) failed_tags_.erase(failed_tags_.begin());
  failed_tags_.insert(tag);
}

void Uploads::OnEndOfInput() {
  ForEach([](const Incoming& incoming) {
    if (!std::exchange(incoming.request.awaits_messages, false)) return;
    const absl::Status complete = incoming.upload->CheckComplete();
    complete.ok() ? incoming.request.Advance() : incoming.request.Fail(complete);
  });
}

void Uploads::FailAll(const absl::Status& error) {
  ForEach([&error](const Incoming& incoming) { incoming.request.Fail(error); });
}

void Uploads::FailOverdue(Clock::time_point now, const SilenceTimer& silence) {
  ForEach([&](const Incoming& incoming) {
    OpenRequest& request = incoming.request;
    if (!request.awaits_messages || request.running()) return;
    if (now >= request.deadline()) {
      request.Fail(absl::DeadlineExceededError("the deadline passed during the upload"));
    } else if (silence.Expired(request.last_progress())) {
      request.Fail(UploadStalled());
    }
  });
}

void Uploads::AddPiece(const Incoming& incoming, const Request& request) {
  if (!incoming.request.status().ok()) return;
  const absl::Status appended = Append(incoming, request);
  appended.ok() ? incoming.request.Advance() : incoming.request.Fail(appended);
}

absl::Status Uploads::Append(const Incoming& incoming, const Request& request) {
  WARPLINE_ASSIGN_OR_RETURN(const Call::Hold hold, admission_.Admit(request.wire_bytes));
  WARPLINE_ASSIGN_OR_RETURN(
      Jobs jobs, incoming.upload->Append(request.attachments.Get(request.message.put().data())));
  incoming.request.Add(std::move(jobs), hold);
  incoming.request.awaits_messages =
      flow_ == Protocol::Flow::kOneUpload || !incoming.upload->CheckComplete().ok();
  return absl::OkStatus();
}

// A visit may end its own request, but no other.
void Uploads::ForEach(absl::FunctionRef<void(const Incoming&)> visit) {
  for (auto next = open_.begin(); next != open_.end();) visit((next++)->second);
}

}  // namespace warpline::server
