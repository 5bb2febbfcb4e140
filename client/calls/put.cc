#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/calls/operations.h"
#include "client/transport/target.h"
#include "client/weights/weights_source.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

absl::StatusOr<Weights> PutOnOne(ClientCore& core, CallContext& call, WeightsContent content) {
  TensorInfo info;
  std::vector<size_t> fingerprints;
  Lacking lacking;
  WARPLINE_RETURN_IF_ERROR(
      core.RetryOnStream(call, lacking, [&](StreamPool::Lease& lease) -> absl::Status {
        fingerprints.clear();
        WARPLINE_ASSIGN_OR_RETURN(info, PutWeights(call, lease, content, &fingerprints));
        return absl::OkStatus();
      }));
  content.fingerprints = std::make_shared<std::vector<size_t>>(std::move(fingerprints));
  return WeightsSource::Lasting(std::move(content), std::move(info));
}

absl::StatusOr<TensorInfo> PutOn(ClientCore& core, CallContext& call, const std::string& replica,
                                 const WeightsContent& content) {
  absl::StatusOr<StreamPool::Lease> lease = core.streams.Take(call, replica);
  absl::StatusOr<TensorInfo> info = lease.ok() ? PutWeights(call, *lease, content) : lease.status();
  if (absl::IsUnavailable(info.status())) core.streams.Forget(replica);
  return info;
}

// What the attempts of a Put with a name have achieved.
struct Progress {
  std::map<std::string, TensorInfo> done;  // By replica.
  int listed = 0;                          // As in Census.
};

// Uploads to the replicas that answer and are not done yet. They go side by side, so that the
// name moves on all of them at about the same time.
absl::Status PutOnTheRest(ClientCore& core, CallContext& call, const WeightsContent& content,
                          Progress& progress) {
  WARPLINE_ASSIGN_OR_RETURN(Census census, FindReplicas(core, call));
  // A load balancer shows each connection one replica, so those that calls use may be others.
  if (!NamesSeveral(core.options.target)) census.answered.merge(core.streams.IdleReplicas());
  progress.listed = census.listed;
  std::map<std::string, TensorInfo>& done = progress.done;
  std::vector<std::string> rest;
  for (const std::string& replica : census.answered) {
    if (!done.contains(replica)) rest.push_back(replica);
  }
  if (rest.empty()) return absl::OkStatus();

  std::atomic<size_t> next = 0;
  std::mutex mutex;
  absl::Status status;
  const auto upload = [&] {
    for (size_t i = next++; i < rest.size(); i = next++) {
      absl::StatusOr<TensorInfo> info = PutOn(core, call, rest[i], content);
      const std::lock_guard lock(mutex);
      status.Update(info.status());
      if (info.ok()) done[rest[i]] = *std::move(info);
    }
  };
  core.helpers.Share(upload, std::min<int>(rest.size(), core.options.connections) - 1, upload);
  return status;
}

absl::StatusOr<Weights> PutOnAll(ClientCore& core, CallContext& call,
                                 const WeightsContent& content) {
  const std::string& name = content.put.name;
  Progress progress;
  absl::Status status =
      core.Retry(call, [&] { return PutOnTheRest(core, call, content, progress); });
  const std::map<std::string, TensorInfo>& done = progress.done;
  if (done.empty()) return status;
  if (!status.ok()) {
    return absl::Status(status.code(),
                        absl::StrCat(status.message(), ". The name '", name, "' did move on ",
                                     done.size(), " of the replicas; put it again for the rest"));
  }
  TensorInfo info = done.begin()->second;
  for (const auto& [replica, other] : done) {
    if (other.id == info.id) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("put: the matrix changed while it was sent, so the replicas have different "
                     "versions of '",
                     name, "'; put it again"));
  }
  info.names = {name};
  info.missed_replicas = std::max(progress.listed - static_cast<int>(done.size()), 0);
  return WeightsSource::ById(std::move(info));
}

}  // namespace

absl::StatusOr<Weights> Put(ClientCore& core, CallContext& call, WeightsContent content) {
  content.piece_bytes = core.options.piece_bytes;
  return content.put.name.empty() ? PutOnOne(core, call, std::move(content))
                                  : PutOnAll(core, call, content);
}

}  // namespace warpline::client
