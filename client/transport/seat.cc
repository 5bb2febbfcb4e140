#include "client/transport/seat.h"

#include <condition_variable>
#include <utility>
#include <vector>

#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// It has a lock of its own, so that riders who wake together do not queue for the carrier's.
class Inbox final : public Carrier::Listener {
 public:
  void OnReply(absl::StatusOr<absl::Cord> reply, bool /*last*/) override {
    {
      const std::lock_guard lock(mutex_);
      replies_.push_back(std::move(reply));
    }
    changed_.notify_one();
  }

  absl::StatusOr<absl::Cord> Await(CallContext& call) {
    const CallContext::Watch watch(call, [this] {
      const std::lock_guard lock(mutex_);
      changed_.notify_one();
    });
    std::unique_lock lock(mutex_);
    while (replies_.empty()) {
      WARPLINE_RETURN_IF_ERROR(call.status());
      changed_.wait_until(lock, absl::ToChronoTime(call.deadline()));
    }
    absl::StatusOr<absl::Cord> reply = std::move(replies_.front());
    replies_.erase(replies_.begin());
    return reply;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<absl::StatusOr<absl::Cord>> replies_;
};

class Seat final : public RunStream {
 public:
  Seat(Carrier::Ticket ticket, Liveness& liveness)
      : ticket_(std::move(ticket)), liveness_(liveness) {}
  ~Seat() override { ticket_.carrier->Leave(ticket_.tag); }

  const std::string& replica() const override { return ticket_.carrier->replica(); }
  const std::string& peer() const override { return ticket_.carrier->peer(); }
  uint64_t tag() const override { return ticket_.tag; }
  bool readable() const override { return false; }

  absl::Status Send(CallContext& call, absl::Cord message) override {
    WARPLINE_RETURN_IF_ERROR(call.status());
    WARPLINE_ASSIGN_OR_RETURN(absl::Cord member, Carrier::AsMember(message));
    sent_ = Now();
    return ticket_.carrier->Enqueue(ticket_.tag, inbox_, std::move(member));
  }

  absl::StatusOr<absl::Cord> Receive(CallContext& call) override {
    absl::StatusOr<absl::Cord> reply = inbox_->Await(call);
    if (absl::IsDeadlineExceeded(reply.status())) liveness_.NoteTimeout(replica(), sent_);
    return reply;
  }

 private:
  const Carrier::Ticket ticket_;
  Liveness& liveness_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  absl::Time sent_;
};

}  // namespace

std::unique_ptr<RunStream> MakeSeat(Carrier::Ticket ticket, Liveness& liveness) {
  return std::make_unique<Seat>(std::move(ticket), liveness);
}

}  // namespace warpline::client
