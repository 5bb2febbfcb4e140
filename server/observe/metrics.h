#ifndef WARPLINE_SERVER_OBSERVE_METRICS_H_
#define WARPLINE_SERVER_OBSERVE_METRICS_H_

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "server/engine/job.h"

namespace warpline::server {

// A value read at the time of a scrape.
struct Reading {
  const char* name;  // That of a counter ends in "_total". The others are gauges.
  const char* help;
  int64_t value;
};

// Prometheus metrics. Thread-safe.
class Metrics {
 public:
  struct OperationLabel {
    const char* name;    // A literal. It may be listed more than once.
    bool timed = false;  // Whether it can run on the lanes.
  };

  Metrics(int devices, const std::vector<OperationLabel>& operations);
  ~Metrics();

  // `operation` is one of those given to the constructor.
  void CountRequest(std::string_view operation, absl::StatusCode code);
  void TimeRequest(std::string_view operation, const Timing& timing, Clock::duration total);
  void CountLaunch(int device, int64_t rows);

  // The text format. The store limits how many names there are, and what is in them.
  std::string Render(const std::vector<Reading>& readings,
                     const std::map<std::string, std::string>& ids_by_name) const;

 private:
  struct Series;
  const std::unique_ptr<Series> series_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OBSERVE_METRICS_H_
