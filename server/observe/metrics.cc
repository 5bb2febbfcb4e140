#include "server/observe/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>

namespace warpline::server {
namespace {

constexpr std::array kOperations = {"sample", "gemm",   "put",  "temporary",
                                    "list",   "delete", "info", "other"};
constexpr std::array kStages = {"queue", "copy", "kernel", "total"};
constexpr int kCodes = static_cast<int>(absl::StatusCode::kUnauthenticated) + 1;
// The operations before this one run on the lanes.
constexpr auto kTimedOperations = static_cast<size_t>(Operation::kList);

}  // namespace

const char* OperationName(Operation operation) {
  return kOperations[static_cast<size_t>(operation)];
}

// Every series exists from the start, so that rate() sees a first error as an increase.
struct Metrics::Series {
  prometheus::Registry registry;
  prometheus::Counter* requests[kOperations.size()][kCodes];
  prometheus::Histogram* stages[kTimedOperations][kStages.size()];
  std::vector<prometheus::Histogram*> launch_rows;  // By device.
};

Metrics::Metrics(int devices) : series_(std::make_unique<Series>()) {
  auto& requests = prometheus::BuildCounter()
                       .Name("warpline_requests_total")
                       .Help("Finished requests.")
                       .Register(series_->registry);
  auto& stages = prometheus::BuildHistogram()
                     .Name("warpline_stage_seconds")
                     .Help("Time that successful requests spent in each stage.")
                     .Register(series_->registry);
  auto& launch_rows = prometheus::BuildHistogram()
                          .Name("warpline_launch_rows")
                          .Help("Rows in each sampling or GEMM launch.")
                          .Register(series_->registry);
  const prometheus::Histogram::BucketBoundaries seconds = {
      1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 0.25, 1, 10};
  const prometheus::Histogram::BucketBoundaries rows = {1, 2, 4, 8, 16, 32, 64, 128, 256, 1024};

  for (size_t op = 0; op < kOperations.size(); ++op) {
    for (int code = 0; code < kCodes; ++code) {
      series_->requests[op][code] =
          &requests.Add({{"operation", kOperations[op]},
                         {"code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
    }
    for (size_t stage = 0; op < kTimedOperations && stage < kStages.size(); ++stage) {
      series_->stages[op][stage] =
          &stages.Add({{"operation", kOperations[op]}, {"stage", kStages[stage]}}, seconds);
    }
  }
  for (int device = 0; device < devices; ++device) {
    series_->launch_rows.push_back(&launch_rows.Add({{"device", std::to_string(device)}}, rows));
  }
}

Metrics::~Metrics() = default;

void Metrics::CountRequest(Operation operation, absl::StatusCode code) {
  series_->requests[static_cast<size_t>(operation)][static_cast<int>(code)]->Increment();
}

void Metrics::TimeRequest(Operation operation, const Timing& timing, Clock::duration total) {
  const std::array times = {timing.queue, timing.copy, timing.kernel, total};
  for (size_t stage = 0; stage < times.size(); ++stage) {
    series_->stages[static_cast<size_t>(operation)][stage]->Observe(
        std::chrono::duration<double>(times[stage]).count());
  }
}

void Metrics::CountLaunch(int device, int64_t rows) {
  series_->launch_rows[device]->Observe(static_cast<double>(rows));
}

std::string Metrics::Render(const std::vector<Gauge>& gauges) const {
  std::vector<prometheus::MetricFamily> families = series_->registry.Collect();
  for (const Gauge& gauge : gauges) {
    prometheus::ClientMetric metric;
    metric.gauge.value = static_cast<double>(gauge.value);
    families.push_back({gauge.name, gauge.help, prometheus::MetricType::Gauge, {metric}});
  }
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace warpline::server
