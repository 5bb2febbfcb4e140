#ifndef WARPLINE_CLIENT_WEIGHTS_WEIGHTS_SOURCE_H_
#define WARPLINE_CLIENT_WEIGHTS_WEIGHTS_SOURCE_H_

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/transport/client_core.h"
#include "client/weights/upload.h"
#include "warpline/types.h"

namespace warpline {

// What stands behind a Weights handle that can send its content. However many pieces find that a
// replica lacks it, one sends it and the others wait. Thread-safe.
class WeightsSource {
 public:
  using Lease = client::StreamPool::Lease;

  // For weights that were uploaded as `info`, and that any replica may hold.
  static Weights Lasting(client::WeightsContent content, TensorInfo info);
  // For an operand that lives on streams of `core`.
  static Weights Temporary(client::WeightsContent content,
                           std::shared_ptr<client::ClientCore> core);

  // Null for a handle that is only a name.
  static WeightsSource* Of(const Weights& weights) { return weights.source_.get(); }

  // Runs `request` with the id that the weights have on the replica of `lease`. On NOT_FOUND, sends
  // them and runs it once more.
  absl::Status Use(client::ClientCore& core, client::CallContext& call, Lease& lease,
                   absl::FunctionRef<absl::Status(const std::string& id)> request);

  // Frees a temporary before returning, where destruction leaves that to the closing of its
  // streams. Nothing else may be using it.
  void Drop(client::CallContext& call);

 private:
  // The weights on one replica.
  struct Copy {
    std::string id;  // Empty until a temporary is sent.
    uint64_t uploads = 0;
  };
  struct Replica {
    Copy copy;
    bool sending = false;
    std::unique_ptr<Lease> owner;  // A temporary's stream.
  };

  WeightsSource(client::WeightsContent content, std::string id,
                std::shared_ptr<client::ClientCore> core);

  // A copy that is newer than `lost`.
  absl::StatusOr<Copy> Restore(client::ClientCore& core, client::CallContext& call, Lease& lease,
                               const Copy& lost);
  absl::StatusOr<std::string> Send(client::ClientCore& core, client::CallContext& call,
                                   Lease& lease, std::unique_ptr<Lease>& owner) const;

  const client::WeightsContent content_;
  const std::string lasting_id_;
  const std::shared_ptr<client::ClientCore> temporary_core_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, Replica> replicas_;  // Those that it was sent to.
};

}  // namespace warpline

#endif  // WARPLINE_CLIENT_WEIGHTS_WEIGHTS_SOURCE_H_
