#include "server/observe/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <map>

namespace warpline::server {
namespace {

constexpr std::array kStages = {"queue", "copy", "kernel", "total"};
constexpr int kCodes = static_cast<int>(absl::StatusCode::kUnauthenticated) + 1;

}  // namespace

// Every series exists from the start, so that rate() sees a first error as an increase.
struct Metrics::Series {
  prometheus::Registry registry;
  struct OfOperation {
    prometheus::Counter* requests[kCodes];
    prometheus::Histogram* stages[kStages.size()];
  };
  std::map<std::string_view, OfOperation> operations;
  std::vector<prometheus::Histogram*> launch_rows;  // By device.
};

Metrics::Metrics(int devices, const std::vector<OperationLabel>& operations)
    : series_(std::make_unique<Series>()) {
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

  for (const auto& [name, timed] : operations) {
    Series::OfOperation& series = series_->operations[name];
    for (int code = 0; code < kCodes; ++code) {
      series.requests[code] =
          &requests.Add({{"operation", name},
                         {"code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
    }
    for (size_t stage = 0; timed && stage < kStages.size(); ++stage) {
      series.stages[stage] = &stages.Add({{"operation", name}, {"stage", kStages[stage]}}, seconds);
    }
  }
  for (int device = 0; device < devices; ++device) {
    series_->launch_rows.push_back(&launch_rows.Add({{"device", std::to_string(device)}}, rows));
  }
}

Metrics::~Metrics() = default;

void Metrics::CountRequest(std::string_view operation, absl::StatusCode code) {
  series_->operations.at(operation).requests[static_cast<int>(code)]->Increment();
}

void Metrics::TimeRequest(std::string_view operation, const Timing& timing, Clock::duration total) {
  const std::array times = {timing.queue, timing.copy, timing.kernel, total};
  for (size_t stage = 0; stage < times.size(); ++stage) {
    series_->operations.at(operation).stages[stage]->Observe(
        std::chrono::duration<double>(times[stage]).count());
  }
}

void Metrics::CountLaunch(int device, int64_t rows) {
  series_->launch_rows[device]->Observe(static_cast<double>(rows));
}

std::string Metrics::Render(const std::vector<Reading>& readings,
                            const std::map<std::string, std::string>& ids_by_name) const {
  std::vector<prometheus::MetricFamily> families = series_->registry.Collect();
  for (const auto& [name, help, value] : readings) {
    prometheus::ClientMetric metric;
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
    const bool counter = std::string_view(name).ends_with("_total");
    const auto type = counter ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
    families.push_back({name, help, type, {metric}});
  }
  families.push_back({"warpline_weights_name", "1 for each name, with the id that it has now.",
                      prometheus::MetricType::Gauge});
  for (const auto& [name, id] : ids_by_name) {
    prometheus::ClientMetric& metric = families.back().metric.emplace_back();
    metric.label = {{"name", name}, {"id", id}};
    metric.gauge.value = 1;
  }
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace warpline::server
