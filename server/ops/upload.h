// The ways in which weights reach the devices. All of them go through the lanes.
#ifndef WARPLINE_SERVER_OPS_UPLOAD_H_
#define WARPLINE_SERVER_OPS_UPLOAD_H_

#include <memory>
#include <string>
#include <vector>

#include "server/ops/operand.h"
#include "server/ops/operation.h"
#include "server/store/catalog.h"

namespace warpline::server {

struct UploadShape {
  Matrix sent;
  Matrix stored;
};

absl::StatusOr<UploadShape> CheckHeader(const v1::TensorHeader& header);

void Describe(const std::string& id, const Matrix& matrix, v1::TensorInfo& info);
void Describe(const StoredWeights& stored, v1::TensorInfo& info);

// A job that writes `part` to its place in `target`, rounding f32.
std::shared_ptr<Job> MakeWriteJob(Operand part, std::shared_ptr<const Weights> target);

absl::StatusOr<Work> WriteTemporary(const v1::WriteTemporary& request, const OpContext& context);

class ContentHash;

// Lasting weights on their way in, in order. Not thread-safe.
class Upload {
 public:
  // For a caller, within its share of the store.
  static absl::StatusOr<std::unique_ptr<Upload>> Begin(const v1::TensorHeader& header,
                                                       const OpContext& context);

  // Without `room`, the bytes are only hashed, and the upload fails with `room`'s error unless
  // they turn out to be resident.
  Upload(WeightStore& store, const UploadShape& shape, absl::StatusOr<Room> room);

  // The jobs that store the next bytes. Run them one after another.
  absl::StatusOr<std::vector<std::shared_ptr<Job>>> Append(absl::Cord bytes);

  // An error that says how much is missing, unless every byte has been appended.
  absl::Status CheckComplete() const;

  // Once complete, and every job has succeeded. `name` may be empty.
  absl::StatusOr<StoredWeights> Publish(const std::string& name);

 private:
  WeightStore& store_;
  const UploadShape shape_;
  const absl::StatusOr<Room> room_;
  const std::shared_ptr<ContentHash> hash_;
  int64_t received_ = 0;
  absl::Cord pending_;  // The start of an element whose end has not come.
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_UPLOAD_H_
