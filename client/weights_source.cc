#include "client/weights_source.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "tensor/status_macros.h"

namespace warpline {

using client::Call;
using client::Operand;
using client::Session;

WeightsSource::WeightsSource(Operand operand, std::string id, std::shared_ptr<Session> session)
    : operand_(std::move(operand)),
      lasting_id_(std::move(id)),
      temporary_session_(std::move(session)) {}

Weights WeightsSource::Lasting(Operand operand, TensorInfo info) {
  Weights weights;
  weights.source_.reset(new WeightsSource(std::move(operand), info.id, nullptr));
  weights.info_ = std::move(info);
  return weights;
}

Weights WeightsSource::Temporary(Operand operand, std::shared_ptr<Session> session) {
  Weights weights;
  weights.info_ = {.dtype = operand.stored_as, .rows = operand.rows, .columns = operand.columns};
  weights.source_.reset(new WeightsSource(std::move(operand), "", std::move(session)));
  return weights;
}

absl::Status WeightsSource::Use(Session& session, Call& call, Lease& lease,
                                absl::FunctionRef<absl::Status(const std::string&)> request) {
  if (temporary_session_ != nullptr && temporary_session_.get() != &session) {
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
  WARPLINE_ASSIGN_OR_RETURN(copy, Restore(session, call, lease, copy));
  return request(copy.id);
}

absl::StatusOr<WeightsSource::Copy> WeightsSource::Restore(Session& session, Call& call,
                                                           Lease& lease, const Copy& lost) {
  const Call::Watch watch(call, [this] {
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
  const absl::StatusOr<std::string> id = Send(session, call, lease, owner);
  lock.lock();
  replica.sending = false;
  changed_.notify_all();
  WARPLINE_RETURN_IF_ERROR(id.status());
  replica.copy = {*id, replica.copy.uploads + 1};
  std::swap(replica.owner, owner);
  return replica.copy;
}

absl::StatusOr<std::string> WeightsSource::Send(Session& session, Call& call, Lease& lease,
                                                std::unique_ptr<Lease>& owner) const {
  if (temporary_session_ != nullptr) {
    WARPLINE_ASSIGN_OR_RETURN(Lease taken, session.streams.Take(call, lease.replica()));
    owner = std::make_unique<Lease>(std::move(taken));
    return PutTemporary(session, call, *owner, lease, operand_);
  }
  WARPLINE_ASSIGN_OR_RETURN(const TensorInfo info, PutWeights(session, call, lease, operand_));
  if (info.id == lasting_id_) return info.id;
  return absl::FailedPreconditionError(absl::StrCat(
      "weights: a replica lacks ", lasting_id_, ", and the matrix has changed since it was put"));
}

void WeightsSource::Drop(Call& call) {
  for (auto& [name, replica] : replicas_) {
    if (replica.owner == nullptr) continue;
    client::Request request;
    request.message.set_drop_temporary(replica.copy.id);
    if (!Exchange(call, *replica.owner, std::move(request)).ok()) replica.owner->set_idle(false);
  }
  replicas_.clear();
}

}  // namespace warpline
