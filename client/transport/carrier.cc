#include "client/transport/carrier.h"

#include <utility>

#include "proto/codec.h"
#include "tensor/status_macros.h"
#include "warpline/v1/warpline.pb.h"

namespace warpline::client {
namespace {

// Under the least that --max-message-bytes can be.
constexpr size_t kBundleBytes = size_t{120} << 10;

thread_local Carrier* driven_here = nullptr;

}  // namespace

absl::StatusOr<absl::Cord> Carrier::AsMember(const absl::Cord& request) {
  if (request.size() > kBundleBytes) return absl::AbortedError("too large for a bundle");
  std::string member = BundlePrefix(request);
  member.reserve(member.size() + request.size());
  for (const absl::string_view chunk : request.Chunks()) member.append(chunk.data(), chunk.size());
  return absl::Cord(std::move(member));
}

Carrier* Carrier::DrivenHere() { return driven_here; }

std::optional<Carrier::Ticket> Carrier::Board() {
  const std::lock_guard lock(mutex_);
  if (closed_) return std::nullopt;
  ++riders_;
  return Ticket{shared_from_this(), ++last_tag_};
}

absl::Status Carrier::Enqueue(uint64_t tag, std::shared_ptr<Listener> listener, absl::Cord member) {
  std::unique_lock lock(mutex_);
  WARPLINE_RETURN_IF_ERROR(failure_);
  if (closed_) return absl::AbortedError("its rider has left");
  unanswered_[tag] = std::move(listener);
  outbox_.push_back(std::move(member));
  if (std::exchange(driver_will_look_, true)) return absl::OkStatus();
  lock.unlock();
  lease_.whole().Wake();
  return absl::OkStatus();
}

void Carrier::Leave(uint64_t tag) {
  std::unique_lock lock(mutex_);
  if (--riders_ == 0) {
    closed_ = true;
    if (!unanswered_.empty()) {
      // Closing the stream cancels all that is left on it.
      lease_.set_idle(false);
      lock.unlock();
      return driving_.Cancel();
    }
  } else if (unanswered_.contains(tag)) {
    v1::RunRequest cancel;
    cancel.set_tag(tag);
    cancel.mutable_cancel();
    outbox_.push_back(*AsMember(Encode(cancel)));
  } else {
    return;
  }
  if (std::exchange(driver_will_look_, true)) return;
  lock.unlock();
  lease_.whole().Wake();
}

void Carrier::Drive() {
  driven_here = this;
  absl::Status status;
  while (status.ok()) {
    absl::StatusOr<std::optional<absl::Cord>> reply =
        lease_.whole().ReceiveWhileSending(driving_, [this] { return NextBundle(); });
    status = reply.status();
    if (!reply.ok() || !reply->has_value()) break;
    if (!Deliver(**std::move(reply))) status = absl::InternalError("a reply to no request");
  }
  driven_here = nullptr;
  if (!status.ok()) Fail(status);
}

std::optional<absl::Cord> Carrier::NextBundle() {
  const std::lock_guard lock(mutex_);
  if (riders_ == 0 && unanswered_.empty()) return std::nullopt;
  absl::Cord bundle;
  for (size_t count = 0; !outbox_.empty() && count < kMaxBundled; ++count, outbox_.pop_front()) {
    if (count > 0 && bundle.size() + outbox_.front().size() > kBundleBytes) break;
    bundle.Append(std::move(outbox_.front()));
  }
  driver_will_look_ = !bundle.empty();
  return bundle;
}

bool Carrier::Deliver(absl::Cord reply) {
  const ReplyHeading heading = ReadHeading(reply);
  std::unique_lock lock(mutex_);
  driver_will_look_ = true;
  const auto found = unanswered_.find(heading.tag);
  if (found == unanswered_.end()) return false;
  const std::shared_ptr<Listener> listener = found->second;
  if (heading.done) unanswered_.erase(found);
  lock.unlock();
  listener->OnReply(std::move(reply), heading.done);
  return true;
}

void Carrier::Fail(const absl::Status& error) {
  const bool true_for_all = absl::IsUnavailable(error) || IsMarkedRetryable(error);
  const absl::Status failure = true_for_all ? error : absl::AbortedError(error.message());
  std::unique_lock lock(mutex_);
  closed_ = true;
  failure_ = failure;
  lease_.set_idle(false);
  const auto unanswered = std::exchange(unanswered_, {});
  lock.unlock();
  for (const auto& [tag, listener] : unanswered) listener->OnReply(failure, /*last=*/true);
}

}  // namespace warpline::client
