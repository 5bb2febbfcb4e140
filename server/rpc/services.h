#ifndef WARPLINE_SERVER_RPC_SERVICES_H_
#define WARPLINE_SERVER_RPC_SERVICES_H_

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "server/engine/budget.h"
#include "server/engine/engine.h"
#include "server/observe/log.h"
#include "server/observe/metrics.h"
#include "server/rpc/call.h"
#include "server/rpc/limits.h"
#include "server/shared/regions.h"
#include "server/store/catalog.h"
#include "server/store/screens.h"

namespace warpline::server {

// What the metrics and the log call the requests that are not in the table of operations.
inline constexpr char kList[] = "list";
inline constexpr char kDelete[] = "delete";
inline constexpr char kInfo[] = "info";
inline constexpr char kRegion[] = "region";
inline constexpr char kOther[] = "other";

// Those, and the names in the table.
std::vector<Metrics::OperationLabel> OperationLabels();

// How a request ended.
struct Outcome {
  const char* operation = kOther;
  absl::Status status;
  std::string tag;      // Tells the requests of one call apart.
  std::string weights;  // What it uploaded, held or deleted.
  std::optional<Timing> timing;
  Clock::duration total{};
};

// What every call shares. All of it is thread-safe, and outlives the calls.
struct Services {
  const Limits& limits;
  const Backend& backend;
  const int lanes;  // On each device.
  Engine& engine;
  Catalog& catalog;
  Screens& screens;
  Budget& admitted;
  Regions& regions;
  Metrics& metrics;
  const Log& log;
  const std::string replica;
  std::atomic<bool> ready = true;
  std::atomic<bool> draining = false;
  std::atomic<bool> offers_regions = false;

  // Counts and logs a request. Failures and changes to the store are logged at the default level.
  void Record(const Call::Info& call, const Outcome& outcome, bool changed_store = false) const;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_SERVICES_H_
