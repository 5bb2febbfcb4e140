#include "server/store/screens.h"

#include <algorithm>
#include <utility>

namespace warpline::server {
namespace {

// A launch that falls back takes up to 1.7 times as long as the dense path. With this many dense
// ones after it, the mean is under 1.05 times, even if every try falls back.
constexpr int kRestingLaunches = 15;

// A screen that lost its room waits this many times as long as it took to build. So a store that is
// full on and off spends little of its time building.
constexpr int kRebuildPause = 10;

// A build takes one lane, for this many bytes of weights at a time, so that calls hardly wait.
constexpr int64_t kPartBytes = int64_t{16} << 20;

kernels::ScreenedHead Describe(const Weights& head, int device, const Arena::Range* screen) {
  return {.dtype = head.dtype,
          .weights = head.data(device),
          .tokens = head.rows,
          .width = head.columns,
          .screen = screen == nullptr ? nullptr : head.Locate(*screen, device)};
}

// Builds the screen for a range of tokens on one device. It keeps the weights only while it runs,
// so that a build does not hold on to the memory of deleted ones.
class PartJob : public Job {
 public:
  PartJob(const std::shared_ptr<const Weights>& head, std::shared_ptr<const Arena::Range> screen,
          int device, int64_t first, int64_t end)
      : Job({.operation = "screen", .weights = screen.get(), .device = device}, /*rows=*/1, {}),
        head_(head),
        screen_(std::move(screen)),
        first_(first),
        end_(end) {}

  std::vector<Command> Stage(Batch& batch, const Buffers& /*buffers*/) override {
    running_head_ = head_.lock();
    if (running_head_ == nullptr || screen_->lost()) return {};
    return {kernels::BuildScreenArgs{Describe(*running_head_, batch.device, screen_.get()), first_,
                                     end_}};
  }

  void Collect(Batch& /*batch*/, const Buffers& /*buffers*/) override { running_head_ = nullptr; }

 private:
  const std::weak_ptr<const Weights> head_;
  const std::shared_ptr<const Arena::Range> screen_;
  const int64_t first_;
  const int64_t end_;
  std::shared_ptr<const Weights> running_head_;
};

}  // namespace

// One job of a build runs at a time.
struct Screens::Build {
  std::weak_ptr<const Weights> head;
  std::shared_ptr<const Arena::Range> range;
  Clock::time_point started = Clock::now();
  int device = 0;
  int64_t next_token = 0;
  bool failed = false;
};

std::optional<kernels::ScreenedHead> Screens::Choose(const std::shared_ptr<const Weights>& head,
                                                     int device,
                                                     std::span<const kernels::RowParams> rows) {
  if (!enabled_ || head->one_off || !backend_.ScreenPays(Describe(*head, device, nullptr), rows)) {
    return std::nullopt;
  }
  ScreenState& state = head->screen();
  Lock lock(state.mutex);
  if (state.building) return std::nullopt;
  if (state.range != nullptr && state.range->lost()) {
    state.range = nullptr;
    state.no_build_before = Clock::now() + kRebuildPause * state.build_time;
  }
  if (state.range != nullptr) {
    if (state.resting == 0) return Describe(*head, device, state.range.get());
    --state.resting;
    return std::nullopt;
  }
  if (Clock::now() < state.no_build_before) return std::nullopt;
  state.range = store_.ReserveSpare(kernels::ScreenBytes(head->rows, head->columns));
  if (state.range == nullptr) return std::nullopt;
  state.building = true;
  std::shared_ptr<const Arena::Range> range = state.range;
  lock.unlock();
  StartBuild(head, std::move(range));
  return std::nullopt;
}

void Screens::Learn(const Weights& head, std::span<const kernels::ScreenReport> reports) {
  int64_t candidates = 0;
  int64_t fallen_back = 0;
  for (const kernels::ScreenReport& report : reports) {
    fallen_back += report.fell_back;
    if (report.fell_back == 0) candidates += report.candidates;
  }
  rows_ += std::ssize(reports);
  candidates_ += candidates;
  fallen_back_ += fallen_back;
  if (fallen_back == 0) return;
  ScreenState& state = head.screen();
  const Lock lock(state.mutex);
  state.resting = kRestingLaunches;
}

void Screens::StartBuild(const std::shared_ptr<const Weights>& head,
                         std::shared_ptr<const Arena::Range> range) {
  const auto build = std::make_shared<Build>(Build{head, std::move(range)});
  const Jobs placing = store_.JobsToPlace(*build->range);
  if (placing.empty()) return Continue(build);
  Submit(build, placing.front());
}

void Screens::Submit(const std::shared_ptr<Build>& build, std::shared_ptr<Job> job) {
  engine_.Submit(std::move(job), Clock::time_point::max(),
                 [this, build](const absl::Status& status, const Timing& /*timing*/) {
                   build->failed = !status.ok();
                   Continue(build);
                 });
}

void Screens::Continue(const std::shared_ptr<Build>& build) {
  std::shared_ptr<const Weights> head = build->head.lock();
  if (head == nullptr) return;
  if (build->next_token == head->rows) {
    ++build->device;
    build->next_token = 0;
  }
  const bool broken = build->failed || build->range->lost();
  if (!broken && build->device < head->devices()) {
    const int64_t first = build->next_token;
    build->next_token = std::min(head->rows, first + kPartBytes / head->row_bytes());
    auto part =
        std::make_shared<PartJob>(head, build->range, build->device, first, build->next_token);
    head = nullptr;
    return Submit(build, std::move(part));
  }
  ScreenState& state = head->screen();
  const Lock lock(state.mutex);
  state.building = false;
  state.build_time = Clock::now() - build->started;
  if (broken) {
    state.range = nullptr;
    state.no_build_before = Clock::now() + kRebuildPause * state.build_time;
  } else {
    ++builds_;
  }
}

}  // namespace warpline::server
