#include "kernels/gemm/plan/planner.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <set>

#include "tensor/status_macros.h"

namespace warpline::kernels {
namespace {

constexpr int kHeatRounds = 3;
constexpr int kFinalRounds = 13;
constexpr size_t kFinalists = 6;
constexpr size_t kMaxWinners = 4096;
// A smaller lead over our kernel is within the trials' error, and ours is cheaper to launch.
constexpr float kLeadNeeded = 1.02F;

struct Candidate {
  GemmPlan plan;
  std::vector<float> times;  // Sorted.

  // The lower quartile, since requests that run meanwhile only ever add time.
  float time() const { return times[times.size() / 4]; }
};

GemmArgs WithRows(GemmArgs shape, int64_t m) {
  shape.m = m;
  return shape;
}

std::vector<Candidate> Gather(const GemmArgs& shape, SuggestAlgorithms suggest) {
  const auto paddings = PaddingsOf(shape);
  std::set<int64_t> sizes(paddings.begin(), paddings.end());
  if (!sizes.contains(shape.m)) sizes.insert(0);
  std::vector<Candidate> candidates;
  for (const int64_t padded_rows : sizes) {
    for (const auto& algorithm : suggest(WithRows(shape, std::max(shape.m, padded_rows)))) {
      candidates.push_back({CublasPlan{algorithm, padded_rows}});
    }
  }
  return candidates;
}

// Times the candidates in turns, so that drift treats them alike, and sorts them.
void Race(std::vector<Candidate>& candidates, int rounds, const GemmArgs& shape, Trials& trials) {
  for (int round = 0; round < rounds; ++round) {
    for (Candidate& candidate : candidates) {
      const float time =
          trials.Time(candidate.plan, shape).value_or(std::numeric_limits<float>::infinity());
      candidate.times.insert(std::ranges::upper_bound(candidate.times, time), time);
    }
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::time);
}

absl::StatusOr<bool> MatchesAt(const GemmPlan& plan, const GemmArgs& shape, Trials& trials) {
  WARPLINE_ASSIGN_OR_RETURN(const uint64_t ours, trials.Digest({}, shape));
  const absl::StatusOr<uint64_t> theirs = trials.Digest(plan, shape);
  return theirs.ok() && *theirs == ours;
}

absl::StatusOr<bool> MatchesOurKernel(const GemmPlan& plan, const GemmArgs& shape, int64_t max_rows,
                                      Trials& trials) {
  const RowBucket bucket = BucketOf(shape.m);
  for (const int64_t m : std::set{bucket.first, shape.m, std::min(bucket.last, max_rows)}) {
    WARPLINE_ASSIGN_OR_RETURN(const bool matches, MatchesAt(plan, WithRows(shape, m), trials));
    if (!matches) return false;
  }
  return true;
}

}  // namespace

bool WorthPlanning(const GemmArgs& shape) {
  // Smaller sizes leave little to win and too few sums to judge by. Rows that do not start on
  // multiples of 16 bytes get cuBLASLt's slowest kernels. It has none for our long sums.
  return shape.n >= 64 && shape.k >= 64 && shape.k % 8 == 0 && shape.k <= kMaxF32SumK;
}

absl::StatusOr<GemmPlan> ChoosePlan(const GemmArgs& shape, SuggestAlgorithms suggest,
                                    Trials& trials) {
  WARPLINE_ASSIGN_OR_RETURN(const int64_t max_rows, trials.Prepare(shape));
  if (max_rows == 0) return GemmPlan();
  GemmArgs tried = WithRows(shape, std::min(shape.m, max_rows));
  tried.row_capacity = std::min(shape.row_capacity, max_rows);

  std::vector<Candidate> heat = Gather(tried, suggest);
  Race(heat, kHeatRounds, tried, trials);
  std::vector<Candidate> finalists = {Candidate{}};
  for (const Candidate& candidate : heat) {
    WARPLINE_ASSIGN_OR_RETURN(const bool matches,
                              MatchesOurKernel(candidate.plan, tried, max_rows, trials));
    if (matches) finalists.push_back({candidate.plan});
    if (finalists.size() == kFinalists) break;
  }
  Race(finalists, kFinalRounds, tried, trials);
  const auto ours = std::ranges::find_if(finalists, [](const Candidate& c) { return !c.plan; });
  return finalists.front().time() * kLeadNeeded < ours->time() ? finalists.front().plan
                                                               : GemmPlan();
}

absl::StatusOr<GemmPlan> ExactPlanner::Choose(GemmArgs shape, SuggestAlgorithms suggest,
                                              Trials& trials) {
  shape.row_capacity = 0;
  const std::tuple key(BucketOf(shape.m).last, shape.n, shape.k, shape.c_stride, shape.operand,
                       shape.result);
  if (!winners_.contains(key)) {
    if (winners_.size() == kMaxWinners) winners_.clear();
    WARPLINE_ASSIGN_OR_RETURN(const GemmPlan winner, ChoosePlan(shape, suggest, trials));
    winners_[key] = winner;
  }
  const GemmPlan& winner = winners_[key];
  if (!winner) return winner;
  WARPLINE_ASSIGN_OR_RETURN(const int64_t max_rows, trials.Prepare(shape));
  if (shape.m > max_rows) return GemmPlan();
  WARPLINE_ASSIGN_OR_RETURN(const bool matches, MatchesAt(winner, shape, trials));
  return matches ? winner : GemmPlan();
}

}  // namespace warpline::kernels
