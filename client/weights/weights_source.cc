#include "client/weights/weights_source.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/runtime/fork_guard.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

using client::CallContext;
using client::ClientCore;
using client::WeightsContent;

absl::StatusOr<TensorInfo> HoldOn(CallContext& call, WeightsSource::Lease& owner,
                                  const std::string& id_or_name) {
  client::Request request;
  request.message.set_hold_weights(id_or_name);
  WARPLINE_ASSIGN_OR_RETURN(const client::Reply reply, Exchange(call, owner, std::move(request)));
  owner.set_idle(false);
  return client::FromProto(reply.message.put().tensor());
}

}  // namespace

WeightsSource::WeightsSource(Kind kind, WeightsContent content, std::string id,
                             std::shared_ptr<ClientCore> core)
    : kind_(kind), content_(std::move(content)), id_(std::move(id)), core_(std::move(core)) {}

Weights WeightsSource::ById(TensorInfo info) {
  Weights weights;
  weights.info_ = std::move(info);
  return weights;
}

Weights WeightsSource::Wrap(std::unique_ptr<WeightsSource> source, TensorInfo info) {
  Weights weights = ById(std::move(info));
  weights.source_.reset(source.release(), [](WeightsSource* last) {
    if (!client::ForkGuard::Forked()) delete last;  // Its streams are the parent's.
  });
  return weights;
}

Weights WeightsSource::Lasting(WeightsContent content, TensorInfo info) {
  std::unique_ptr<WeightsSource> source(
      new WeightsSource(Kind::kLasting, std::move(content), info.id, nullptr));
  return Wrap(std::move(source), std::move(info));
}

Weights WeightsSource::Temporary(WeightsContent content, std::shared_ptr<ClientCore> core) {
  TensorInfo info = {.dtype = content.stored_as(),
                     .rows = content.rows,
                     .columns = content.columns,
                     .has_bias = !content.put.bias.empty(),
                     .scale = content.put.scale,
                     .soft_cap = content.put.soft_cap};
  std::unique_ptr<WeightsSource> source(
      new WeightsSource(Kind::kTemporary, std::move(content), "", std::move(core)));
  return Wrap(std::move(source), std::move(info));
}

absl::StatusOr<Weights> WeightsSource::Hold(const std::shared_ptr<ClientCore>& core,
                                            CallContext& call, const std::string& id_or_name) {
  TensorInfo info;
  std::unique_ptr<Lease> owner;
  client::Lacking lacking;
  WARPLINE_RETURN_IF_ERROR(core->RetryOnStream(call, lacking, [&](Lease& lease) -> absl::Status {
    WARPLINE_ASSIGN_OR_RETURN(info, HoldOn(call, lease, id_or_name));
    owner = std::make_unique<Lease>(std::move(lease));
    return absl::OkStatus();
  }));
  std::unique_ptr<WeightsSource> source(new WeightsSource(Kind::kHeld, {}, info.id, core));
  Replica& first = source->replicas_[owner->replica()];
  first = {.copy = {info.id, 1}, .owner = std::move(owner)};
  return Wrap(std::move(source), std::move(info));
}

absl::Status WeightsSource::Use(ClientCore& core, CallContext& call, Lease& lease,
                                absl::FunctionRef<absl::Status(const std::string&)> request) {
  if (core_ != nullptr && core_.get() != &core) {
    return absl::InvalidArgumentError(
        "weights: a temporary or a hold serves only the client that made it");
  }
  Copy copy = CopyOn(lease.replica());
  if (!copy.id.empty()) {
    if (absl::Status status = request(copy.id); !absl::IsNotFound(status)) return status;
  }
  WARPLINE_ASSIGN_OR_RETURN(copy, Restore(core, call, lease, copy));
  absl::Status status = request(copy.id);
  if (!absl::IsNotFound(status)) return status;
  // The new copy was lost as well, as when the server closes its idle stream. Retry as a whole.
  return client::MarkRetryable(absl::AbortedError(
      absl::StrCat("a replica lost the weights before they were used: ", status.message())));
}

std::string WeightsSource::IdOn(const ClientCore& core, const std::string& replica) {
  return core_ == nullptr || core_.get() == &core ? CopyOn(replica).id : "";
}

WeightsSource::Copy WeightsSource::CopyOn(const std::string& replica) {
  const std::lock_guard lock(mutex_);
  const auto found = replicas_.find(replica);
  if (found != replicas_.end() && found->second.copy.generation > 0) return found->second.copy;
  return {.id = kind_ == Kind::kLasting ? id_ : ""};
}

absl::StatusOr<WeightsSource::Copy> WeightsSource::Restore(ClientCore& core, CallContext& call,
                                                           Lease& lease, const Copy& lost) {
  const CallContext::Watch watch(call, [this] {
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  });
  std::unique_ptr<Lease> owner;
  std::unique_lock lock(mutex_);
  Replica& replica = replicas_[lease.replica()];
  while (replica.providing) {
    WARPLINE_RETURN_IF_ERROR(call.status());
    changed_.wait_until(lock, absl::ToChronoTime(call.deadline()));
    // A replica that failed one piece would fail those that waited too, each in its own time.
    if (!replica.providing && absl::IsUnavailable(replica.outcome)) return replica.outcome;
  }
  if (replica.copy.generation > lost.generation) return replica.copy;

  replica.providing = true;
  lock.unlock();
  const absl::StatusOr<std::string> id = Provide(core, call, lease, owner);
  lock.lock();
  replica.providing = false;
  replica.outcome = id.status();
  changed_.notify_all();
  WARPLINE_RETURN_IF_ERROR(id.status());
  replica.copy = {*id, replica.copy.generation + 1};
  std::swap(replica.owner, owner);
  return replica.copy;
}

absl::StatusOr<std::string> WeightsSource::Provide(ClientCore& core, CallContext& call,
                                                   Lease& lease,
                                                   std::unique_ptr<Lease>& owner) const {
  if (kind_ == Kind::kLasting) {
    if (lease.is_seat()) return absl::AbortedError("an upload needs a stream of its own");
    WARPLINE_ASSIGN_OR_RETURN(const TensorInfo info, PutWeights(call, lease, content_));
    if (info.id == id_) return id_;
    return client::MatrixHasChanged();
  }
  WARPLINE_ASSIGN_OR_RETURN(Lease taken, core.streams.Take(call, lease.replica()));
  owner = std::make_unique<Lease>(std::move(taken));
  if (kind_ == Kind::kTemporary) return PutTemporary(core, call, *owner, content_);
  WARPLINE_RETURN_IF_ERROR(HoldOn(call, *owner, id_).status());
  return id_;
}

void WeightsSource::Release(const CallContext& call) {
  // The result is in hand, so a replica that has since paused must not hold it up.
  CallContext brief({.timeout = call.status().ok() ? absl::Seconds(1) : absl::ZeroDuration(),
                     .deadline = call.deadline()});
  for (auto& [name, replica] : replicas_) {
    if (replica.owner == nullptr || !brief.status().ok()) continue;
    client::Request request;
    if (is_temporary()) {
      request.message.set_drop_temporary(replica.copy.id);
    } else {
      request.message.set_release_weights(replica.copy.id);
    }
    if (!Exchange(brief, *replica.owner, std::move(request)).ok()) replica.owner->set_idle(false);
  }
  replicas_.clear();
}

}  // namespace warpline
