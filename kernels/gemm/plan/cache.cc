#include "kernels/gemm/plan/cache.h"

#include <algorithm>
#include <utility>

namespace warpline::kernels {

PlanCache::PlanCache(size_t capacity, MakePlan make_plan, Rows rows)
    : capacity_(capacity),
      make_plan_(std::move(make_plan)),
      rows_(rows),
      thread_([this] { Work(); }) {}

PlanCache::~PlanCache() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

GemmPlan PlanCache::Find(const GemmArgs& shape) {
  const std::lock_guard lock(mutex_);
  if (shape.one_off && !entries_.contains(KeyOf(shape))) return {};
  const Entry* entry = Use(shape);
  return entry == nullptr ? GemmPlan() : entry->plan.value_or(GemmPlan());
}

absl::StatusOr<GemmPlan> PlanCache::Await(const GemmArgs& shape) {
  std::unique_lock lock(mutex_);
  const Entry* entry = nullptr;
  changed_.wait(lock, [&] {
    entry = Use(shape);
    return entry != nullptr && entry->planned;
  });
  return entry->plan;
}

void PlanCache::AwaitAll() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] {
    return std::ranges::all_of(entries_, [](const auto& item) { return item.second.planned; });
  });
}

PlanCache::Key PlanCache::KeyOf(const GemmArgs& shape) const {
  return {rows_ == Rows::kExact ? shape.m : BucketOf(shape.m).last,
          std::ranges::max(PaddingsOf(shape)),
          shape.n,
          shape.k,
          shape.c_stride,
          shape.operand,
          shape.result};
}

const PlanCache::Entry* PlanCache::Use(const GemmArgs& shape) {
  const Key key = KeyOf(shape);
  auto found = entries_.find(key);
  if (found == entries_.end()) {
    if (entries_.size() == capacity_) {
      const auto stalest = std::ranges::min_element(entries_, {}, [](const auto& item) {
        return std::pair(!item.second.planned, item.second.last_use);
      });
      if (!stalest->second.planned) return nullptr;
      entries_.erase(stalest);
    }
    found = entries_.try_emplace(key).first;
    waiting_.push_back(shape);
    changed_.notify_all();
  }
  found->second.last_use = ++uses_;
  return &found->second;
}

void PlanCache::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !waiting_.empty(); });
    if (stopping_) return;
    const GemmArgs shape = waiting_.front();
    waiting_.pop_front();
    lock.unlock();
    absl::StatusOr<GemmPlan> plan = make_plan_(shape);
    lock.lock();
    Entry& entry = entries_.at(KeyOf(shape));
    entry.plan = std::move(plan);
    entry.planned = true;
    changed_.notify_all();
  }
}

}  // namespace warpline::kernels
