#include "client/weights/weights_source.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "tensor/status_macros.h"

namespace warpline {

using client::CallContext;
using client::ClientCore;
using client::WeightsContent;

WeightsSource::WeightsSource(WeightsContent content, std::string id,
                             std::shared_ptr<ClientCore> core)
    : content_(std::move(content)), lasting_id_(std::move(id)), temporary_core_(std::move(core)) {}

Weights WeightsSource::Lasting(WeightsContent content, TensorInfo info) {
  Weights weights;
  weights.source_.reset(new WeightsSource(std::move(content), info.id, nullptr));
  weights.info_ = std::move(info);
  return weights;
}

Weights WeightsSource::Temporary(WeightsContent content, std::shared_ptr<ClientCore> core) {
  Weights weights;
  weights.info_ = {.dtype = content.stored_as, .rows = content.rows, .columns = content.columns};
  weights.source_.reset(new WeightsSource(std::move(content), "", std::move(core)));
  return weights;
}

absl::Status WeightsSource::Use(ClientCore& core, CallContext& call, Lease& lease,
                                absl::FunctionRef<absl::Status(const std::string&)> request) {
  if (temporary_core_ != nullptr && temporary_core_.get() != &core) {
    return absl::InvalidArgumentError("weights: a temporary serves only the client that made it");
  }
  Copy copy{.id = lasting_id_};
  {
    const std::lock_guard lock(mutex_);
    const auto found = replicas_.find(lease.replica());
    if (found != replicas_.end() && found->second.copy.uploads > 0) copy = found->second.copy;
  }
  if (!copy.id.empty()) {
    if (absl::Status status = request(copy.id); !absl::IsNotFound(status)) return status;
  }
  WARPLINE_ASSIGN_OR_RETURN(copy, Restore(core, call, lease, copy));
  return request(copy.id);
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
  while (replica.sending) {
    WARPLINE_RETURN_IF_ERROR(call.status());
    changed_.wait_until(lock, absl::ToChronoTime(call.deadline()));
  }
  if (replica.copy.uploads > lost.uploads) return replica.copy;

  replica.sending = true;
  lock.unlock();
  const absl::StatusOr<std::string> id = Send(core, call, lease, owner);
  lock.lock();
  replica.sending = false;
  changed_.notify_all();
  WARPLINE_RETURN_IF_ERROR(id.status());
  replica.copy = {*id, replica.copy.uploads + 1};
  std::swap(replica.owner, owner);
  return replica.copy;
}

absl::StatusOr<std::string> WeightsSource::Send(ClientCore& core, CallContext& call, Lease& lease,
                                                std::unique_ptr<Lease>& owner) const {
  if (temporary_core_ != nullptr) {
    WARPLINE_ASSIGN_OR_RETURN(Lease taken, core.streams.Take(call, lease.replica()));
    owner = std::make_unique<Lease>(std::move(taken));
    return PutTemporary(core, call, *owner, lease, content_);
  }
  WARPLINE_ASSIGN_OR_RETURN(const TensorInfo info, PutWeights(core, call, lease, content_));
  if (info.id == lasting_id_) return info.id;
  return absl::FailedPreconditionError(absl::StrCat(
      "weights: a replica lacks ", lasting_id_, ", and the matrix has changed since it was put"));
}

void WeightsSource::Drop(CallContext& call) {
  for (auto& [name, replica] : replicas_) {
    if (replica.owner == nullptr) continue;
    client::Request request;
    request.message.set_drop_temporary(replica.copy.id);
    if (!Exchange(call, *replica.owner, std::move(request)).ok()) replica.owner->set_idle(false);
  }
  replicas_.clear();
}

}  // namespace warpline
