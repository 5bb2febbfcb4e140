#include "client/transport/carrier.h"

#include <condition_variable>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "proto/codec.h"
#include "tensor/status_macros.h"
#include "warpline/v1/warpline.pb.h"

namespace warpline::client {
namespace {

// Under the least that --max-message-bytes can be.
constexpr size_t kBundleBytes = size_t{120} << 10;

// A copy, so that a rider who leaves early need not wait for the write to give its memory back.
absl::Cord AsMember(const absl::Cord& request) {
  std::string member = BundlePrefix(request);
  member.reserve(member.size() + request.size());
  for (const absl::string_view chunk : request.Chunks()) member.append(chunk.data(), chunk.size());
  return absl::Cord(std::move(member));
}

}  // namespace

// It has a lock of its own, so that riders who wake together do not queue for the carrier's.
struct Carrier::Inbox {
  void Add(absl::StatusOr<absl::Cord> reply, bool last) {
    {
      const std::lock_guard lock(mutex);
      replies.push_back(std::move(reply));
      answered = last;
    }
    changed.notify_one();
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<absl::StatusOr<absl::Cord>> replies;
  std::atomic<bool> answered = true;
};

class Carrier::Seat final : public RunStream {
 public:
  Seat(std::shared_ptr<Carrier> carrier, uint64_t tag) : carrier_(std::move(carrier)), tag_(tag) {}
  ~Seat() override { carrier_->Leave(tag_, !inbox_->answered); }

  const std::string& replica() const override { return carrier_->lease_.replica(); }
  const std::string& peer() const override { return carrier_->lease_.stream().peer(); }
  uint64_t tag() const override { return tag_; }
  bool readable() const override { return false; }

  absl::Status Send(CallContext& call, absl::Cord message) override {
    WARPLINE_RETURN_IF_ERROR(call.status());
    if (message.size() > kBundleBytes) return absl::AbortedError("too large for a bundle");
    sent_ = absl::Now();
    return carrier_->Enqueue(tag_, inbox_, AsMember(message));
  }

  absl::StatusOr<absl::Cord> Receive(CallContext& call) override {
    Inbox& inbox = *inbox_;
    const CallContext::Watch watch(call, [&inbox] {
      const std::lock_guard lock(inbox.mutex);
      inbox.changed.notify_one();
    });
    std::unique_lock lock(inbox.mutex);
    while (inbox.replies.empty() && call.status().ok()) {
      inbox.changed.wait_until(lock, absl::ToChronoTime(call.deadline()));
    }
    if (inbox.replies.empty()) return GiveUp(call);
    absl::StatusOr<absl::Cord> reply = std::move(inbox.replies.front());
    inbox.replies.erase(inbox.replies.begin());
    return reply;
  }

 private:
  absl::Status GiveUp(const CallContext& call) const {
    Liveness& liveness = carrier_->liveness_;
    absl::Status status = call.status();
    if (absl::IsDeadlineExceeded(status) && liveness.several() &&
        liveness.OfReplica(replica())->last() < sent_) {
      liveness.Doubt();
    }
    return status;
  }

  const std::shared_ptr<Carrier> carrier_;
  const uint64_t tag_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  absl::Time sent_;
};

Carrier::Carrier(StreamPool::Lease lease, Liveness& liveness)
    : lease_(std::move(lease)), liveness_(liveness) {}

std::unique_ptr<RunStream> Carrier::Board() {
  const std::lock_guard lock(mutex_);
  if (closed_) return nullptr;
  ++riders_;
  return std::make_unique<Seat>(shared_from_this(), ++last_tag_);
}

absl::Status Carrier::Enqueue(uint64_t tag, std::shared_ptr<Inbox> inbox, absl::Cord request) {
  std::unique_lock lock(mutex_);
  WARPLINE_RETURN_IF_ERROR(failure_);
  inbox->answered = false;
  unanswered_[tag] = std::move(inbox);
  outbox_.push_back(std::move(request));
  if (std::exchange(driver_will_look_, true)) return absl::OkStatus();
  lock.unlock();
  lease_.whole().Wake();
  return absl::OkStatus();
}

void Carrier::Leave(uint64_t tag, bool unanswered) {
  std::unique_lock lock(mutex_);
  if (--riders_ == 0) {
    closed_ = true;
    const bool abandoned = !unanswered_.empty();
    if (abandoned) lease_.set_idle(false);
    lock.unlock();
    // Closing the stream cancels all that is left on it.
    abandoned ? driving_.Cancel() : lease_.whole().Wake();
  } else if (unanswered && failure_.ok()) {
    v1::RunRequest cancel;
    cancel.set_tag(tag);
    cancel.mutable_cancel();
    outbox_.push_back(AsMember(Encode(cancel)));
    lock.unlock();
    lease_.whole().Wake();
  }
}

void Carrier::Drive() {
  const auto next = [this]() -> std::optional<absl::Cord> {
    const std::lock_guard lock(mutex_);
    if (riders_ == 0 && unanswered_.empty()) return std::nullopt;
    return NextBundle();
  };
  for (;;) {
    absl::StatusOr<std::optional<absl::Cord>> reply =
        lease_.whole().ReceiveWhileSending(driving_, next);
    if (!reply.ok()) return Fail(reply.status());
    if (!reply->has_value()) return;
    if (!Deliver(**std::move(reply))) return Fail(absl::InternalError("a reply to no request"));
  }
}

absl::Cord Carrier::NextBundle() {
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
  const auto found = unanswered_.find(heading.tag);
  if (found == unanswered_.end()) return false;
  const std::shared_ptr<Inbox> inbox = found->second;
  if (heading.done) unanswered_.erase(found);
  lock.unlock();
  inbox->Add(std::move(reply), heading.done);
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
  for (const auto& [tag, inbox] : unanswered) inbox->Add(failure, /*last=*/true);
}

}  // namespace warpline::client
