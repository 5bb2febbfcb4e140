#ifndef WARPLINE_SERVER_STORE_SCREENS_H_
#define WARPLINE_SERVER_STORE_SCREENS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "kernels/screen/args.h"
#include "server/backend/backend.h"
#include "server/engine/engine.h"
#include "server/store/weight_store.h"

namespace warpline::server {

struct ScreenCounts {
  int64_t rows = 0;        // That went through a screen, those that fell back included.
  int64_t candidates = 0;  // Of the rows that did not fall back.
  int64_t fallen_back = 0;
  int64_t builds = 0;  // Finished.
};

// Decides which launches use a screen (docs/screen.md), and builds screens in the background for
// the heads that want one. No decision of it changes a result. Thread-safe. Outlives the lanes.
class Screens {
 public:
  Screens(bool enabled, const Backend& backend, WeightStore& store, Engine& engine)
      : enabled_(enabled), backend_(backend), store_(store), engine_(engine) {}

  // For a lane that is staging a launch of these rows. Returns the screen if the launch should use
  // it, and starts to build one if it should but there is none. The pointers last for that launch.
  std::optional<kernels::ScreenedHead> Choose(const std::shared_ptr<const Weights>& head,
                                              int device, std::span<const kernels::RowParams> rows);

  // After a launch that used the screen.
  void Learn(const Weights& head, std::span<const kernels::ScreenReport> reports);

  ScreenCounts counts() const { return {rows_, candidates_, fallen_back_, builds_}; }

 private:
  struct Build;

  void StartBuild(const std::shared_ptr<const Weights>& head,
                  std::shared_ptr<const Arena::Range> range);
  void Submit(const std::shared_ptr<Build>& build, std::shared_ptr<Job> job);
  void Continue(const std::shared_ptr<Build>& build);

  const bool enabled_;
  const Backend& backend_;
  WeightStore& store_;
  Engine& engine_;
  std::atomic<int64_t> rows_ = 0;
  std::atomic<int64_t> candidates_ = 0;
  std::atomic<int64_t> fallen_back_ = 0;
  std::atomic<int64_t> builds_ = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_SCREENS_H_
