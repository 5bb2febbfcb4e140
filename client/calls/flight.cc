#include "client/calls/flight.h"

#include <mutex>
#include <utility>

#include "client/weights/weights_source.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

class Flight final : public Shortcut,
                     public Carrier::Listener,
                     public std::enable_shared_from_this<Flight> {
 public:
  Flight(ClientCore& core, Carrier::Ticket ticket, absl::Cord member, ReadReply read)
      : aboard_(new Aboard{Bundler::SmallCall(core.bundler), core.transport->liveness(),
                           std::move(ticket), std::move(read)}),
        member_(std::move(member)) {}

  void Start(std::function<void(bool)> over) override {
    std::unique_lock lock(mutex_);
    if (aboard_ == nullptr) {
      lock.unlock();
      return over(false);
    }
    over_ = std::move(over);
    const Carrier::Ticket ticket = aboard_->ticket;
    lock.unlock();
    const absl::Status sent =
        ticket.carrier->Enqueue(ticket.tag, shared_from_this(), std::move(member_));
    if (!sent.ok()) Land(nullptr);
  }

  void Abandon(bool late) override {
    if (const std::lock_guard lock(mutex_); late && aboard_ != nullptr) {
      aboard_->liveness.NoteTimeout(aboard_->ticket.carrier->replica(), start_);
    }
    Land(nullptr);
  }

  void OnReply(absl::StatusOr<absl::Cord> reply, bool last) override {
    Land(reply.ok() && last ? &*reply : nullptr);
  }

 private:
  // What refers to the client or the caller. It goes before `over_` says that the call is over.
  struct Aboard {
    Bundler::SmallCall counted;
    Liveness& liveness;
    Carrier::Ticket ticket;
    ReadReply read;
  };

  void Land(const absl::Cord* wire) {
    std::unique_lock lock(mutex_);
    std::unique_ptr<Aboard> aboard = std::move(aboard_);
    if (aboard == nullptr) return;
    const std::function<void(bool)> over = std::move(over_);
    lock.unlock();
    bool complete = false;
    if (wire != nullptr) {
      const absl::StatusOr<Reply> reply = DecodeReply(*wire);
      complete = reply.ok() && !reply->message.has_error() &&
                 aboard->read(*reply, absl::ToDoubleMicroseconds(Now() - start_));
    }
    // Only now, so that a call which the callback starts finds the carrier open.
    aboard->ticket.carrier->Leave(aboard->ticket.tag);
    aboard = nullptr;
    if (over) over(complete);
  }

  const absl::Time start_ = Now();
  std::mutex mutex_;
  std::unique_ptr<Aboard> aboard_;  // Null once it has landed.
  std::function<void(bool)> over_;
  absl::Cord member_;
};

absl::StatusOr<absl::Cord> MakeMember(ClientCore& core, CallContext& call, const Weights& weights,
                                      const Carrier::Ticket& ticket, RequestMaker make) {
  WeightsSource* source = WeightsSource::Of(weights);
  const std::string id = source ? source->IdOn(core, ticket.carrier->replica()) : weights.id();
  if (source != nullptr && id.empty()) return absl::NotFoundError("");
  WARPLINE_ASSIGN_OR_RETURN(Request request, make(id));
  return Carrier::AsMember(EncodeRequest(call, ticket.tag, request));
}

}  // namespace

std::shared_ptr<Shortcut> MakeFlight(ClientCore& core, CallContext& call, const Weights& weights,
                                     RequestMaker make, ReadReply read) {
  std::optional<Carrier::Ticket> ticket = core.bundler.BoardAtOnce();
  if (!ticket) return nullptr;
  absl::StatusOr<absl::Cord> member = MakeMember(core, call, weights, *ticket, make);
  if (member.ok()) {
    return std::make_shared<Flight>(core, *std::move(ticket), *std::move(member), std::move(read));
  }
  ticket->carrier->Leave(ticket->tag);
  return nullptr;
}

}  // namespace warpline::client
