// The two requests by which a stream keeps one version of some weights for a while.

#include <optional>

#include "server/base/quote.h"
#include "server/ops/weights_messages.h"

namespace warpline::server {
namespace {

absl::StatusOr<Work> PlanHold(const v1::RunRequest& run, const OpContext& context) {
  const std::optional<WeightStore::Held> held =
      context.catalog.store().TakeHold(run.hold_weights());
  if (!held) return NoSuchWeights(run.hold_weights());
  StreamWeights::Holds& holds = context.stream_weights.held[held->stored.weights->id];
  holds.held = *held;
  ++holds.count;
  return Work{
      .finish = [reply = DescribingReply(held->stored)](const v1::Timing&) { return reply; }};
}

absl::StatusOr<Work> PlanRelease(const v1::RunRequest& run, const OpContext& context) {
  auto& held = context.stream_weights.held;
  const auto found = held.find(run.release_weights());
  if (found == held.end()) {
    return absl::NotFoundError("release_weights: this stream holds no weights with the id " +
                               Quote(run.release_weights()));
  }
  if (--found->second.count == 0) held.erase(found);
  return Work();
}

}  // namespace

Operation HoldOperation() {
  return {.name = "hold", .kind = v1::RunRequest::kHoldWeights, .plan = PlanHold};
}

Operation ReleaseOperation() {
  return {.name = "hold", .kind = v1::RunRequest::kReleaseWeights, .plan = PlanRelease};
}

}  // namespace warpline::server
