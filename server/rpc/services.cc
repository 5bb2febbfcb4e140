#include "server/rpc/services.h"

namespace warpline::server {

void Services::Record(const Call::Info& call, const Outcome& outcome) const {
  const absl::Status& status = outcome.status;
  metrics.CountRequest(outcome.operation, status.code());
  if (status.ok() && outcome.timing) {
    metrics.TimeRequest(outcome.operation, *outcome.timing, outcome.total);
  }
  const Log::Level level =
      status.ok() || absl::IsCancelled(status) ? Log::Level::kDebug : Log::Level::kInfo;
  if (!log.enabled(level)) return;
  log.Write(level, "request",
            {{"request_id", call.request_id},
             {"tag", outcome.tag},
             {"traceparent", call.traceparent},
             {"peer", call.connection},
             {"operation", OperationName(outcome.operation)},
             {"code", absl::StatusCodeToString(status.code())},
             {"total_us", outcome.total / std::chrono::microseconds(1)},
             {"error", std::string(status.message())}});
}

}  // namespace warpline::server
