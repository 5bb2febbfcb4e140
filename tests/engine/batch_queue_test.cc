#include "server/engine/batch_queue.h"

#include <gtest/gtest.h>

#include <random>
#include <tuple>

#include "tests/engine/fakes.h"

namespace warpline::server {
namespace {

std::optional<Batch> Pop(BatchQueue& queue) {
  std::vector<std::shared_ptr<Job>> expired;
  return queue.Pop(0, Clock::now(), expired);
}

TEST(BatchQueue, ABulkJobYieldsBetweenRanges) {
  BatchQueue queue({.lanes = 1});
  const auto bulk = BulkJob(2);
  const auto small = SmallJob();
  queue.Push(bulk);
  queue.Push(small);
  for (const auto& expected : {bulk, small, bulk}) {
    const Batch batch = Pop(queue).value();
    EXPECT_EQ(batch.pieces.front().job, expected);
    queue.Release(batch);
    if (batch.bulk) queue.ReleaseBulkLane(0);
  }
  EXPECT_FALSE(Pop(queue));
}

// How many lanes a bulk job gets at `now`. It leaves the queue as it found it.
int LanesForBulk(BatchQueue& queue, Clock::time_point now) {
  const auto job = BulkJob(100);
  queue.Push(job);
  std::vector<std::shared_ptr<Job>> expired;
  std::vector<Batch> running;
  while (auto batch = queue.Pop(0, now, expired)) running.push_back(*std::move(batch));
  queue.Remove(*job);
  for (const Batch& batch : running) {
    queue.Release(batch);
    queue.ReleaseBulkLane(0);
  }
  return static_cast<int>(running.size());
}

TEST(BatchQueue, BulkJobsGetFewLanesDuringASmallCallAndBrieflyAfterIt) {
  for (const auto& [lanes, many, few] :
       {std::tuple{1, 1, 1}, {2, 1, 1}, {4, 3, 2}, {8, 7, 2}, {16, 15, 4}}) {
    BatchQueue queue({.lanes = lanes});
    const Clock::time_point start = Clock::now();
    EXPECT_EQ(LanesForBulk(queue, start), many);
    queue.Push(SmallJob());
    const Batch small = Pop(queue).value();
    EXPECT_EQ(LanesForBulk(queue, start + std::chrono::hours(1)), few);
    queue.Release(small);
    EXPECT_EQ(LanesForBulk(queue, start + BatchQueue::kSmallCallGap / 2), few);
    EXPECT_EQ(LanesForBulk(queue, Clock::now() + BatchQueue::kSmallCallGap), many);
  }
}

TEST(BatchQueue, MuchWorkMakesAJobBulkHoweverFewItsBytes) {
  for (const int64_t rows : {10, 11}) {
    BatchQueue queue({.bulk_work = 100});
    queue.Push(std::make_shared<FakeJob>(BatchKey{}, rows, RowCost{.work = 10}));
    EXPECT_EQ(Pop(queue).value().bulk, rows == 11);
  }
}

TEST(BatchQueue, AnExclusiveJobRunsNextAndAlone) {
  BatchQueue queue({.lanes = 4});
  queue.Push(SmallJob());
  const Batch running = Pop(queue).value();
  const auto waiting = SmallJob();
  queue.Push(waiting);
  queue.Push(std::make_shared<FakeJob>(BatchKey{"alone"}, 1, RowCost{}, Priority::kExclusive));
  EXPECT_FALSE(Pop(queue));
  queue.Release(running);
  const Batch alone = Pop(queue).value();
  EXPECT_TRUE(alone.exclusive);
  EXPECT_FALSE(Pop(queue));
  queue.Release(alone);
  EXPECT_EQ(Pop(queue).value().pieces.front().job, waiting);
}

TEST(BatchQueue, ALaunchIsBoundedInWorkButTakesAtLeastARow) {
  for (const auto& [work, rows] : {std::pair{30, 3}, {500, 1}}) {
    BatchQueue queue({.launch_work = 100});
    queue.Push(std::make_shared<FakeJob>(BatchKey{}, 50, RowCost{.work = work}));
    EXPECT_EQ(Pop(queue).value().rows, rows);
  }
}

TEST(BatchQueue, RandomLaunchesFitTheBuffersHoldOneKeyAndCoverRowsInOrder) {
  struct Model {
    int64_t variant;
    RowCost bytes;
    int64_t next_row = 0;
  };
  std::mt19937 random(1);
  const auto size = [&](int bits) {
    return static_cast<int64_t>(random() >> (32 - bits + random() % bits));
  };
  BatchQueue queue({.lanes = 4});
  std::map<std::shared_ptr<Job>, Model> models;
  for (int i = 0; i < 300; ++i) {
    const Model model{static_cast<int64_t>(random() % 3), {size(23), size(21), size(22)}};
    const auto job =
        std::make_shared<FakeJob>(BatchKey{"fake", nullptr, {model.variant}}, size(8), model.bytes);
    models[job] = model;
    queue.Push(job);
  }
  while (const std::optional<Batch> batch = Pop(queue)) {
    RowCost total;
    int64_t rows = 0;
    for (const Piece& piece : batch->pieces) {
      Model& model = models[piece.job];
      EXPECT_EQ(model.variant, models[batch->pieces.front().job].variant);
      EXPECT_EQ(piece.first, std::exchange(model.next_row, piece.first + piece.rows));
      EXPECT_EQ(piece.launch_row, std::exchange(rows, rows + piece.rows));
      total = {total.input + piece.rows * model.bytes.input,
               total.output + piece.rows * model.bytes.output,
               total.scratch + piece.rows * model.bytes.scratch};
    }
    EXPECT_TRUE(rows == 1 || total.input <= kLaunchBytes);
    EXPECT_LE(total.output, kLaunchBytes);
    EXPECT_LE(total.scratch, Buffers::kScratchBytes);
    queue.Release(*batch);
    if (batch->bulk) queue.ReleaseBulkLane(0);
  }
  for (const auto& [job, model] : models) EXPECT_EQ(model.next_row, job->rows());
  EXPECT_EQ(queue.jobs() + queue.bytes(), 0);
}

}  // namespace
}  // namespace warpline::server
