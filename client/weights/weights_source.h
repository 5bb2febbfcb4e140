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

// What stands behind a Weights handle that is more than a name. It provides the weights on each
// replica that a call reaches: by uploading them, or by holding those that are there. However many
// pieces need that at once, one does it and the others wait. Thread-safe.
class WeightsSource {
 public:
  using Lease = client::StreamPool::Lease;

  // For weights that were uploaded as `info`, and that any replica may have.
  static Weights Lasting(client::WeightsContent content, TensorInfo info);
  // For a version of named weights. It has no source: uploading it again after the name has moved
  // on would leave weights that nothing frees.
  static Weights ById(TensorInfo info);
  // For a matrix that lives on streams of `core`.
  static Weights Temporary(client::WeightsContent content,
                           std::shared_ptr<client::ClientCore> core);
  // Finds a replica that has `id_or_name`, and holds the version that it has now.
  static absl::StatusOr<Weights> Hold(const std::shared_ptr<client::ClientCore>& core,
                                      client::CallContext& call, const std::string& id_or_name);

  // Null for a handle that is only an id or a name.
  static WeightsSource* Of(const Weights& weights) { return weights.source_.get(); }

  // Whether info() has the shape. It does for every handle that the library made.
  static bool HasShape(const Weights& weights) {
    return Of(weights) != nullptr || !weights.info().names.empty();
  }

  bool is_temporary() const { return kind_ == Kind::kTemporary; }

  // Runs `request` with the id that the weights have on the replica of `lease`. NOT_FOUND means
  // that this replica cannot have them.
  absl::Status Use(client::ClientCore& core, client::CallContext& call, Lease& lease,
                   absl::FunctionRef<absl::Status(const std::string& id)> request);

  // The id to try on `replica`. Empty if Use would have more to do, or would refuse.
  std::string IdOn(const client::ClientCore& core, const std::string& replica);

  // Frees a temporary or a hold, and keeps its streams for other calls. Destruction frees them too,
  // a little later, by closing the streams. Nothing else may be using this source.
  void Release(const client::CallContext& call);

 private:
  enum class Kind { kLasting, kTemporary, kHeld };

  // The weights on one replica.
  struct Copy {
    std::string id;           // Empty if they must be provided before use.
    uint64_t generation = 0;  // How often they have been provided.
  };
  struct Replica {
    Copy copy;
    bool providing = false;
    absl::Status outcome;          // Of the last attempt to provide them.
    std::unique_ptr<Lease> owner;  // The stream that a temporary or a hold ends with.
  };

  WeightsSource(Kind kind, client::WeightsContent content, std::string id,
                std::shared_ptr<client::ClientCore> core);
  static Weights Wrap(std::unique_ptr<WeightsSource> source, TensorInfo info);

  Copy CopyOn(const std::string& replica);
  // A copy that is newer than `lost`.
  absl::StatusOr<Copy> Restore(client::ClientCore& core, client::CallContext& call, Lease& lease,
                               const Copy& lost);
  absl::StatusOr<std::string> Provide(client::ClientCore& core, client::CallContext& call,
                                      Lease& lease, std::unique_ptr<Lease>& owner) const;

  const Kind kind_;
  const client::WeightsContent content_;            // Unless kHeld.
  const std::string id_;                            // Unless kTemporary.
  const std::shared_ptr<client::ClientCore> core_;  // Unless kLasting.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, Replica> replicas_;  // Those that it was provided on.
};

}  // namespace warpline

#endif  // WARPLINE_CLIENT_WEIGHTS_WEIGHTS_SOURCE_H_
