#ifndef WARPLINE_SERVER_OBSERVE_METRICS_H_
#define WARPLINE_SERVER_OBSERVE_METRICS_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/engine/job.h"

namespace warpline::server {

// Labels come from this list and from status codes, never from callers.
enum class Operation { kSample, kGemm, kPut, kTemporary, kList, kDelete, kInfo, kOther };

const char* OperationName(Operation operation);

// A value read at the time of a scrape.
struct Gauge {
  const char* name;
  const char* help;
  int64_t value;
};

// Prometheus metrics. Thread-safe.
class Metrics {
 public:
  explicit Metrics(int devices);
  ~Metrics();

  void CountRequest(Operation operation, absl::StatusCode code);
  void TimeRequest(Operation operation, const Timing& timing, Clock::duration total);
  void CountLaunch(int device, int64_t rows);

  // The text format.
  std::string Render(const std::vector<Gauge>& gauges) const;

 private:
  struct Series;
  const std::unique_ptr<Series> series_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OBSERVE_METRICS_H_
