// The three requests that create, fill and drop a temporary.

#include <memory>

#include "server/base/quote.h"
#include "server/ops/weights_messages.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

absl::StatusOr<Work> PlanCreate(const v1::RunRequest& run, const OpContext& context) {
  WARPLINE_ASSIGN_OR_RETURN(const UploadHeader header,
                            CheckHeader(run.create_temporary(), context.payloads.attachments()));
  if (!run.create_temporary().name().empty()) return Invalid("name: a temporary cannot have one");
  if (!header.bias.empty()) WARPLINE_RETURN_IF_ERROR(context.admit(header.bias.size()));
  WARPLINE_ASSIGN_OR_RETURN(
      const auto temporary,
      context.catalog.CreateTemporary(context.connection, header.sent, header.stored));
  return Work{JobsToPrepare(context.catalog.store(), header, temporary->weights()),
              [temporary, &kept = context.stream_weights](const v1::Timing&) {
                kept.temporaries[temporary->id()] = temporary;
                return DescribingReply({.weights = temporary->weights()});
              }};
}

absl::StatusOr<Work> PlanWrite(const v1::RunRequest& run, const OpContext& context) {
  const v1::WriteTemporary& request = run.write_temporary();
  WARPLINE_ASSIGN_OR_RETURN(const auto temporary, context.catalog.FindTemporary(request.id()));
  WARPLINE_RETURN_IF_ERROR(context.admit(0));
  WARPLINE_ASSIGN_OR_RETURN(const Payload data, context.payloads.Input("data", request));
  const int64_t offset = request.offset();
  const int64_t bytes = data.size();
  WARPLINE_RETURN_IF_ERROR(temporary->BeginWrite(offset, bytes));
  // Ends the write when the request is over, however it ends.
  const std::shared_ptr<bool> written(new bool(false), [=](const bool* outcome) {
    temporary->EndWrite(offset, bytes, *outcome);
    delete outcome;
  });
  const Matrix& sent = temporary->sent();
  const Operand part{sent, "data", data, offset / ElementBytes(sent.dtype)};
  return Work{{MakeWriteJob(part, temporary->weights())}, [written](const v1::Timing&) {
                *written = true;
                return Reply();
              }};
}

absl::StatusOr<Work> PlanDrop(const v1::RunRequest& run, const OpContext& context) {
  if (context.stream_weights.temporaries.erase(run.drop_temporary()) > 0) return Work();
  return absl::NotFoundError("drop_temporary: this stream holds no temporary " +
                             Quote(run.drop_temporary()));
}

}  // namespace

Operation CreateTemporaryOperation() {
  return {.name = "temporary", .kind = v1::RunRequest::kCreateTemporary, .plan = PlanCreate};
}

Operation WriteTemporaryOperation() {
  return {.name = "temporary", .kind = v1::RunRequest::kWriteTemporary, .plan = PlanWrite};
}

Operation DropTemporaryOperation() {
  return {.name = "temporary", .kind = v1::RunRequest::kDropTemporary, .plan = PlanDrop};
}

}  // namespace warpline::server
