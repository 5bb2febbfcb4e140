// PutTensor: an upload of lasting weights, in as many messages as the caller likes.

#include <memory>
#include <utility>

#include "server/ops/weights_messages.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

absl::StatusOr<Work> PlanPut(const v1::RunRequest& run, const OpContext& context) {
  if (!run.put().has_header()) return Invalid("header: missing from an upload's first message");
  WARPLINE_ASSIGN_OR_RETURN(const UploadHeader header,
                            CheckHeader(run.put().header(), context.payloads.attachments()));
  WeightStore& store = context.catalog.store();
  const WeightStore::Naming naming{run.put().header().name()};
  if (!naming.name.empty()) WARPLINE_RETURN_IF_ERROR(CheckName("name", naming.name));
  WARPLINE_RETURN_IF_ERROR(store.CheckNaming(naming));
  auto room = context.catalog.Reserve(context.connection, header.stored, Arena::End::kLow);
  // Repeating an upload must succeed even when the first one filled the store.
  if (!room.ok() && !store.HoldsAny(header.stored)) return room.status();
  const auto upload = std::make_shared<Upload>(store, header, std::move(room));
  const auto finish = [upload, naming](const v1::Timing&) -> absl::StatusOr<Reply> {
    WARPLINE_ASSIGN_OR_RETURN(const StoredWeights stored, upload->Publish(naming));
    return DescribingReply(stored);
  };
  return Work{upload->Start(), finish, upload};
}

}  // namespace

Operation PutOperation() {
  return {.name = "put", .kind = v1::RunRequest::kPut, .plan = PlanPut, .rpc = "PutTensor"};
}

}  // namespace warpline::server
