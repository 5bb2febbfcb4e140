#include "server/engine/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <random>
#include <thread>

#include "server/base/errors.h"
#include "tests/engine/fakes.h"

namespace warpline::server {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

struct Ending {
  absl::Status status;
  Timing timing;
};

class EngineTest : public ::testing::Test {
 protected:
  ~EngineTest() override { valve_.Open(); }

  void Start(int devices, int lanes, EngineOptions options = {}) {
    std::vector<std::vector<std::unique_ptr<Stream>>> streams(devices);
    for (auto& device : streams) {
      for (int i = 0; i < lanes; ++i) device.push_back(std::make_unique<FakeStream>(valve_));
    }
    options.on_fatal = [this](const absl::Status& status) { fatal_.set_value(status); };
    engine_ = std::make_unique<Engine>(std::move(streams), options);
  }

  // A second completion would throw.
  std::future<Ending> Submit(std::shared_ptr<Job> job,
                             Clock::duration timeout = std::chrono::hours(1)) {
    const auto ending = std::make_shared<std::promise<Ending>>();
    std::future<Ending> future = ending->get_future();
    engine_->Submit(std::move(job), Clock::now() + timeout,
                    [ending](const absl::Status& status, const Timing& timing) {
                      ending->set_value({status, timing});
                    });
    return future;
  }

  Valve valve_;
  std::promise<absl::Status> fatal_;
  std::unique_ptr<Engine> engine_;
  const int weights_ = 0;
};

TEST_F(EngineTest, JobsThatWaitForTheSameWeightsShareOneLaunchThoughLanesAreFree) {
  Start(1, 4);
  valve_.Close();
  auto first = Submit(SmallJob(&weights_));
  valve_.AwaitLaunches(1);
  std::vector<std::future<Ending>> rest(20);
  for (auto& ending : rest) ending = Submit(SmallJob(&weights_));
  EXPECT_EQ(engine_->stats().busy_lanes, 1);
  valve_.Open();
  EXPECT_EQ(first.get().timing.launch_rows, 1);
  for (auto& ending : rest) EXPECT_EQ(ending.get().timing.launch_rows, 20);
}

TEST_F(EngineTest, WithoutMergingEveryJobHasItsOwnLaunch) {
  Start(1, 2, {.merge = false});
  valve_.Close();
  std::vector<std::future<Ending>> endings(6);
  for (auto& ending : endings) ending = Submit(SmallJob(&weights_));
  EXPECT_EQ(engine_->stats().busy_lanes, 2);
  valve_.Open();
  for (auto& ending : endings) EXPECT_EQ(ending.get().timing.launch_rows, 1);
}

TEST_F(EngineTest, BulkWorkLeavesALaneToSmallJobs) {
  Start(1, 3);
  valve_.Close();
  auto bulk = Submit(BulkJob(50));
  EXPECT_EQ(engine_->stats().busy_lanes, 2);
  auto small = Submit(SmallJob());
  EXPECT_EQ(engine_->stats().busy_lanes, 3);
  valve_.Open();
  EXPECT_TRUE(bulk.get().status.ok());
  EXPECT_TRUE(small.get().status.ok());
}

TEST_F(EngineTest, ALaneThatStillSendsABulkReplyCountsAsBulkWork) {
  Start(1, 2);
  Valve reply;
  reply.Close();
  engine_->Submit(BulkJob(1), Clock::time_point::max(),
                  [&](const absl::Status&, const Timing&) { EXPECT_TRUE(reply.Pass().ok()); });
  reply.AwaitLaunches(1);
  auto next = Submit(BulkJob(1));
  EXPECT_TRUE(Submit(SmallJob()).get().status.ok());
  EXPECT_EQ(engine_->stats().queued_jobs, 1);
  reply.Open();
  EXPECT_TRUE(next.get().status.ok());
}

TEST_F(EngineTest, WorkGoesToTheLeastBusyDevice) {
  Start(3, 2);
  valve_.Close();
  const std::vector jobs = {SmallJob(), SmallJob(), SmallJob()};
  std::vector<std::future<Ending>> endings;
  endings.reserve(jobs.size());
  for (const auto& job : jobs) endings.push_back(Submit(job));
  valve_.Open();
  std::set<int> devices;
  for (size_t i = 0; i < jobs.size(); ++i) {
    endings[i].wait();
    devices.insert(jobs[i]->device);
  }
  EXPECT_THAT(devices, ElementsAre(0, 1, 2));
}

TEST_F(EngineTest, ExpiredAndCancelledJobsEndWhileTheLanesAreStalledAndNeverRun) {
  Start(1, 1);
  valve_.Close();
  auto blocker = Submit(SmallJob());
  const auto expiring = SmallJob();
  const auto cancelled = SmallJob();
  auto expired = Submit(expiring, std::chrono::milliseconds(5));
  auto ended = Submit(cancelled);
  engine_->Cancel(cancelled, absl::CancelledError());
  EXPECT_TRUE(absl::IsDeadlineExceeded(expired.get().status));
  EXPECT_TRUE(absl::IsCancelled(ended.get().status));
  valve_.Open();
  EXPECT_TRUE(blocker.get().status.ok());
  const auto late = SmallJob();
  EXPECT_TRUE(absl::IsDeadlineExceeded(Submit(late, -std::chrono::seconds(1)).get().status));
  for (const auto& job : {expiring, cancelled, late}) EXPECT_THAT(job->visits, Each(0));
}

TEST_F(EngineTest, CancellingStopsBetweenRanges) {
  Start(1, 1);
  valve_.Close();
  const auto job = BulkJob(3);
  auto ending = Submit(job);
  engine_->Cancel(job, absl::CancelledError());
  EXPECT_EQ(ending.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  valve_.Open();
  EXPECT_TRUE(absl::IsCancelled(ending.get().status));
  EXPECT_THAT(job->visits, ElementsAre(1, 0, 0));
}

TEST_F(EngineTest, TheLowestBadRowIsNamedWhicheverLaneFinishesFirst) {
  Start(1, 5);
  for (int round = 0; round < 200; ++round) {
    const auto job = BulkJob(8);
    job->bad_from = 2;
    EXPECT_EQ(Submit(job).get().status.message(), "2");
  }
}

TEST_F(EngineTest, OneJobsErrorLeavesItsLaunchMatesAlone) {
  Start(1, 1);
  valve_.Close();
  auto blocker = Submit(SmallJob());
  const auto bad = SmallJob();
  bad->bad_from = 0;
  auto failed = Submit(bad);
  auto fine = Submit(SmallJob());
  valve_.Open();
  EXPECT_TRUE(blocker.get().status.ok());
  EXPECT_FALSE(failed.get().status.ok());
  const Ending ending = fine.get();
  EXPECT_TRUE(ending.status.ok());
  EXPECT_EQ(ending.timing.launch_rows, 2);
}

TEST_F(EngineTest, RunningOutOfMemoryFailsOnlyThatLaunch) {
  Start(1, 1);
  valve_.Open(absl::ResourceExhaustedError("out of memory"));
  EXPECT_EQ(Submit(SmallJob()).get().status,
            Retryable(absl::ResourceExhaustedError("out of memory")));
  valve_.Open();
  EXPECT_TRUE(Submit(SmallJob()).get().status.ok());
}

TEST_F(EngineTest, ALostDeviceFailsRunningWaitingAndLaterJobs) {
  Start(1, 1);
  valve_.Close();
  auto running = Submit(SmallJob());
  auto waiting = Submit(SmallJob());
  valve_.Open(absl::UnavailableError("gone"));
  EXPECT_EQ(fatal_.get_future().get().message(), "gone");
  valve_.Open();
  EXPECT_TRUE(absl::IsUnavailable(running.get().status));
  EXPECT_TRUE(absl::IsUnavailable(waiting.get().status));
  EXPECT_TRUE(absl::IsUnavailable(Submit(SmallJob()).get().status));
}

TEST_F(EngineTest, AHungLaneIsFatalAndItsJobEndsWithoutIt) {
  Start(1, 1, {.lane_timeout = std::chrono::milliseconds(20)});
  valve_.Close();
  EXPECT_TRUE(absl::IsUnavailable(Submit(SmallJob()).get().status));
  EXPECT_THAT(std::string(fatal_.get_future().get().message()),
              ::testing::HasSubstr("--lane-timeout"));
}

TEST_F(EngineTest, RandomJobsEndOnceAndThoseThatSucceedSawEachRowOnce) {
  Start(2, 3, {.spin = std::chrono::microseconds(20)});
  const int weights[2] = {};
  const auto caller = [&](int seed) {
    std::mt19937 random(seed);
    std::vector<std::pair<std::shared_ptr<FakeJob>, std::future<Ending>>> jobs;
    for (int i = 0; i < 1000; ++i) {
      const void* key = random() % 3 == 0 ? nullptr : &weights[random() % 2];
      const auto job =
          random() % 4 == 0 ? BulkJob(random() % 6, key) : SmallJob(key, random() % 700);
      const bool hurried = random() % 4 == 0;
      jobs.emplace_back(
          job, hurried ? Submit(job, std::chrono::microseconds(random() % 300)) : Submit(job));
      if (random() % 4 == 0)
        engine_->Cancel(jobs[random() % jobs.size()].first, absl::CancelledError());
    }
    int succeeded = 0;
    for (auto& [job, ending] : jobs) {
      const bool ok = ending.get().status.ok();
      succeeded += ok ? 1 : 0;
      EXPECT_TRUE(
          std::ranges::all_of(job->visits, [&](int n) { return n == 1 || (n == 0 && !ok); }));
    }
    EXPECT_GT(succeeded, 400);
  };
  {
    std::vector<std::jthread> callers(3);
    for (int seed = 0; seed < 3; ++seed) callers[seed] = std::jthread(caller, seed);
  }
  const EngineStats stats = engine_->stats();
  EXPECT_EQ(stats.queued_jobs + stats.queued_bytes + stats.busy_lanes, 0);
}

}  // namespace
}  // namespace warpline::server
