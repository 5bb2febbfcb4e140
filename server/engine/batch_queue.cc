#include "server/engine/batch_queue.h"

#include <algorithm>

namespace warpline::server {
namespace {

int64_t RowsThatFit(const RowCost& row, const RowCost& room) {
  const auto fit = [](int64_t each, int64_t all) { return each == 0 ? INT64_MAX : all / each; };
  // Scratch holds a GEMM's sums, and a GEMM's time rises in steps of this many rows.
  constexpr int64_t kTileRows = 128;
  int64_t in_scratch = fit(row.scratch, room.scratch);
  if (room.scratch == Buffers::kScratchBytes && in_scratch > kTileRows)
    in_scratch -= in_scratch % kTileRows;
  return std::max<int64_t>(0, std::min({fit(row.input, room.input), fit(row.output, room.output),
                                        in_scratch, fit(row.work, room.work)}));
}

}  // namespace

BatchQueue::BatchQueue(const QueueOptions& options)
    : options_(options), bulk_running_(options.devices) {}

void BatchQueue::Push(std::shared_ptr<Job> job) {
  Group& group = groups_[KeyOf(*job)];
  group.bytes += BytesLeft(*job);
  bytes_ += BytesLeft(*job);
  ++jobs_;
  if (job->priority_ == Priority::kExclusive) ++exclusive_jobs_;
  job->ticket_ = ++last_ticket_;
  group.waiting.emplace(last_ticket_, std::move(job));
}

std::optional<Batch> BatchQueue::Pop(int device, Clock::time_point now,
                                     std::vector<std::shared_ptr<Job>>& expired) {
  for (auto it = OldestRunnable(device, now); it != groups_.end();
       it = OldestRunnable(device, now)) {
    Batch batch = Fill(it->second, now, expired);
    if (batch.pieces.empty()) {
      EraseIfUnused(it);
      continue;
    }
    batch.device = device;
    ++it->second.running[device];
    batch.bulk = it->first.second;
    if (batch.bulk) ++bulk_running_[device];
    const auto any_is = [&batch](Priority priority) {
      return std::ranges::any_of(batch.pieces, [priority](const Piece& piece) {
        return piece.job->priority_ == priority;
      });
    };
    batch.has_small_call = !batch.bulk && any_is(Priority::kInteractive);
    if (batch.has_small_call) ++small_calls_running_;
    batch.exclusive = any_is(Priority::kExclusive);
    if (batch.exclusive) ++exclusive_jobs_;
    ++launches_running_;
    return batch;
  }
  return std::nullopt;
}

void BatchQueue::Release(const Batch& batch) {
  --launches_running_;
  if (batch.exclusive) --exclusive_jobs_;
  if (batch.has_small_call) {
    --small_calls_running_;
    small_calls_expected_until_ = Clock::now() + kSmallCallGap;
  }
  const auto it = groups_.find(KeyOf(*batch.pieces.front().job));
  if (--it->second.running[batch.device] == 0) it->second.running.erase(batch.device);
  EraseIfUnused(it);
}

void BatchQueue::Remove(Job& job) {
  if (job.ticket_ == 0) return;
  const auto it = groups_.find(KeyOf(job));
  Take(it->second, job);
  EraseIfUnused(it);
}

std::vector<std::shared_ptr<Job>> BatchQueue::RemoveIf(
    absl::FunctionRef<bool(const Job&)> unwanted) {
  std::vector<std::shared_ptr<Job>> removed;
  for (const auto& [key, group] : groups_) {
    for (const auto& [ticket, job] : group.waiting) {
      if (unwanted(*job)) removed.push_back(job);
    }
  }
  for (const auto& job : removed) Remove(*job);
  return removed;
}

BatchQueue::GroupKey BatchQueue::KeyOf(const Job& job) const {
  const RowCost& row = job.row_cost_;
  return {job.key_, job.rows_ * (row.input + row.output) > kBulkBytes ||
                        job.rows_ * row.work > options_.bulk_work};
}

int64_t BatchQueue::BytesLeft(const Job& job) {
  return (job.rows_ - job.next_row_) * (job.row_cost_.input + job.row_cost_.output);
}

// Bulk traffic delays small calls mostly by filling the host's cores with copying, in the lanes and
// in the network stack. Fewer lanes thin out both, since callers wait for their replies.
int BatchQueue::BulkLanes(Clock::time_point now) const {
  const int most = std::max(1, options_.lanes - 1);
  if (small_calls_running_ == 0 && now >= small_calls_expected_until_) return most;
  return std::min(most, std::max(2, options_.lanes / 4));
}

bool BatchQueue::MayRun(const GroupKey& key, const Group& group, int device,
                        Clock::time_point now) const {
  if (group.waiting.empty()) return false;
  if (exclusive_jobs_ > 0) {
    return launches_running_ == 0 &&
           group.waiting.begin()->second->priority_ == Priority::kExclusive;
  }
  const auto& [batch_key, bulk] = key;
  if (batch_key.device.value_or(device) != device) return false;
  if (bulk) return bulk_running_[device] < BulkLanes(now);
  const bool waits_for_next_pass = options_.merge && batch_key.weights != nullptr &&
                                   group.running.contains(device) && group.bytes <= kBulkBytes;
  return !waits_for_next_pass;
}

BatchQueue::Groups::iterator BatchQueue::OldestRunnable(int device, Clock::time_point now) {
  auto oldest = groups_.end();
  for (auto it = groups_.begin(); it != groups_.end(); ++it) {
    const Group& group = it->second;
    if (!MayRun(it->first, group, device, now)) continue;
    if (oldest == groups_.end() ||
        group.waiting.begin()->first < oldest->second.waiting.begin()->first) {
      oldest = it;
    }
  }
  return oldest;
}

Batch BatchQueue::Fill(Group& group, Clock::time_point now,
                       std::vector<std::shared_ptr<Job>>& expired) {
  Batch batch;
  RowCost room{kLaunchBytes, kLaunchBytes, Buffers::kScratchBytes, options_.launch_work};
  while (!group.waiting.empty() && (options_.merge || batch.pieces.empty())) {
    Job& job = *group.waiting.begin()->second;
    if (job.deadline_ <= now) {
      expired.push_back(Take(group, job));
      continue;
    }
    const int64_t left = job.rows_ - job.next_row_;
    const int64_t fit = RowsThatFit(job.row_cost_, room);
    // Only the first job is ever cut, so a job that fits one launch gets exactly one.
    if (!batch.pieces.empty() && fit < left) break;
    const int64_t rows = std::min(left, std::max<int64_t>(fit, 1));
    batch.pieces.push_back({Take(group, job), job.next_row_, rows, batch.rows});
    batch.rows += rows;
    job.next_row_ += rows;
    if (rows < left) {
      Push(batch.pieces.back().job);
      break;
    }
    room.input -= rows * job.row_cost_.input;
    room.output -= rows * job.row_cost_.output;
    room.scratch -= rows * job.row_cost_.scratch;
    room.work -= rows * job.row_cost_.work;
  }
  return batch;
}

std::shared_ptr<Job> BatchQueue::Take(Group& group, Job& job) {
  group.bytes -= BytesLeft(job);
  bytes_ -= BytesLeft(job);
  --jobs_;
  if (job.priority_ == Priority::kExclusive) --exclusive_jobs_;
  return std::move(group.waiting.extract(std::exchange(job.ticket_, 0)).mapped());
}

void BatchQueue::EraseIfUnused(Groups::iterator group) {
  if (group->second.waiting.empty() && group->second.running.empty()) groups_.erase(group);
}

}  // namespace warpline::server
