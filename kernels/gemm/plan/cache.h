#ifndef WARPLINE_KERNELS_GEMM_PLAN_CACHE_H_
#define WARPLINE_KERNELS_GEMM_PLAN_CACHE_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>

#include "absl/status/statusor.h"
#include "kernels/gemm/args.h"
#include "kernels/gemm/plan/plan.h"

namespace warpline::kernels {

// Remembers the plans of the shapes used most recently, and makes missing ones on a thread of its
// own. Thread-safe.
class PlanCache {
 public:
  // Called on the cache's thread, one shape at a time. It must not follow the shape's pointers.
  using MakePlan = std::function<absl::StatusOr<GemmPlan>(const GemmArgs& shape)>;

  // Whether a plan serves a bucket of values of M, or one value.
  enum class Rows { kBucket, kExact };

  // Holds at most `capacity` shapes, counting those still to be planned.
  PlanCache(size_t capacity, MakePlan make_plan, Rows rows = Rows::kBucket);
  // Waits for the plan being made, and drops the shapes behind it.
  ~PlanCache();

  // Never waits for planning: gives our own kernel until there is a plan, or if making it failed.
  // An unseen shape is queued for planning, unless it is `one_off`.
  GemmPlan Find(const GemmArgs& shape);

  // Waits for the plan, or for the reason why there is none.
  absl::StatusOr<GemmPlan> Await(const GemmArgs& shape);

  // Waits until no shape is left to plan.
  void AwaitAll();

 private:
  using Key = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, DType, DType>;
  struct Entry {
    bool planned = false;
    absl::StatusOr<GemmPlan> plan = GemmPlan();
    uint64_t last_use = 0;
  };

  Key KeyOf(const GemmArgs& shape) const;
  // Queues an unseen shape. Null if every entry is still to be planned. Needs `mutex_`.
  const Entry* Use(const GemmArgs& shape);
  void Work();

  const size_t capacity_;
  const MakePlan make_plan_;
  const Rows rows_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Key, Entry> entries_;
  std::deque<GemmArgs> waiting_;
  uint64_t uses_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_PLAN_CACHE_H_
