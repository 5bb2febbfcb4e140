#include "server/rpc/services.h"

#include "server/ops/table.h"

namespace warpline::server {

std::vector<Metrics::OperationLabel> OperationLabels() {
  std::vector<Metrics::OperationLabel> labels = {{kList}, {kDelete}, {kInfo}, {kRegion}, {kOther}};
  for (const Operation& operation : Operations())
    labels.push_back({operation.name, /*timed=*/true});
  return labels;
}

void Services::Record(const Call::Info& call, const Outcome& outcome, bool changed_store) const {
  const absl::Status& status = outcome.status;
  metrics.CountRequest(outcome.operation, status.code());
  if (status.ok() && outcome.timing) {
    metrics.TimeRequest(outcome.operation, *outcome.timing, outcome.total);
  }
  const bool routine = status.ok() ? !changed_store : absl::IsCancelled(status);
  const Log::Level level = routine ? Log::Level::kDebug : Log::Level::kInfo;
  if (!log.enabled(level)) return;
  log.Write(level, "request",
            {{"request_id", call.request_id},
             {"tag", outcome.tag},
             {"traceparent", call.traceparent},
             {"peer", call.connection},
             {"operation", outcome.operation},
             {"weights", outcome.weights},
             {"code", absl::StatusCodeToString(status.code())},
             {"total_us", outcome.total / std::chrono::microseconds(1)},
             {"error", std::string(status.message())}});
}

}  // namespace warpline::server
