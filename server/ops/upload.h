// How weights reach the devices. They always go through the lanes.
#ifndef WARPLINE_SERVER_OPS_UPLOAD_H_
#define WARPLINE_SERVER_OPS_UPLOAD_H_

#include <memory>
#include <string>

#include "server/engine/job.h"
#include "server/ops/operand.h"
#include "server/store/weight_store.h"

namespace warpline::server {

// What is known of weights before their matrix comes.
struct UploadHeader {
  Matrix sent;
  WeightsShape stored;
  absl::Cord bias;  // In f32.
};

// What must run on newly reserved weights before their matrix is written.
Jobs JobsToPrepare(WeightStore& store, const UploadHeader& header,
                   std::shared_ptr<const Weights> target);

// A job that writes `part` to its place in `target`, rounding f32.
std::shared_ptr<Job> MakeWriteJob(Operand part, std::shared_ptr<const Weights> target);

class ContentHash;

// Lasting weights on their way in, in order. Not thread-safe.
class Upload {
 public:
  // Without `room`, the bytes are only hashed, and the upload fails with `room`'s error unless
  // they turn out to be resident.
  Upload(WeightStore& store, const UploadHeader& header,
         absl::StatusOr<std::shared_ptr<Weights>> room);

  // These two give jobs that must run one after another: the first ones, and those that store the
  // next bytes.
  Jobs Start();
  absl::StatusOr<Jobs> Append(absl::Cord bytes);

  // An error that says how much is missing, unless every byte has been appended.
  absl::Status CheckComplete() const;

  // Once complete, and every job has succeeded.
  absl::StatusOr<StoredWeights> Publish(const WeightStore::Naming& naming);

 private:
  WeightStore& store_;
  const UploadHeader header_;
  const absl::StatusOr<std::shared_ptr<Weights>> room_;
  const std::shared_ptr<ContentHash> hash_;
  int64_t received_ = 0;
  absl::Cord pending_;  // The start of an element whose end has not come.
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_UPLOAD_H_
