#include "server/engine/batch_queue.h"

#include <gtest/gtest.h>

#include <random>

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
