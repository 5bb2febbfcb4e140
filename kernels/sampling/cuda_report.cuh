// A row that asks for more than a token: log-probabilities, entropy, its kept set or its best
// logits.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_REPORT_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_REPORT_CUH_

#include "kernels/sampling/cuda_draw.cuh"
#include "kernels/sampling/cuda_kept.cuh"
#include "kernels/sampling/report.h"

namespace warpline::kernels::sampling {

// One launch reports on one distribution of each row. So raw log-probabilities wait for a second
// launch if the first must edit the row or find its kept set.
WARPLINE_SHARED bool NeedsSecondLaunch(const RowParams& row) {
  return WantsLogprobs(row, LogprobsMode::kRaw) && (UsesEdits(row) || NeedsKeptSet(row));
}

// What one launch does for one row.
struct Duties {
  __device__ Duties(const RowParams& row, bool second_launch)
      : draws(!second_launch && row.task == RowTask::kDraw),
        raw(WantsLogprobs(row, LogprobsMode::kRaw) && second_launch == NeedsSecondLaunch(row)),
        processed(!second_launch && NeedsKeptSet(row)),
        logprobs(raw || (processed && WantsLogprobs(row, LogprobsMode::kProcessed))),
        k(draws || processed ? EffectiveTopK(row) : 0),
        top_size(logprobs ? max(row.top_logprobs, 0) : 0),
        list_size(second_launch ? 0 : max(row.list_size, 0)) {}

  __device__ int listed() const { return max(top_size, list_size); }

  // How many first tokens to gather before the draw. Those serve the lists too.
  __device__ int shortlisted() const { return k > 0 && raw ? max(k, top_size) : k; }

  bool draws;
  bool raw;        // Sums the input's own distribution.
  bool processed;  // Finds and sums the kept set.
  bool logprobs;   // Writes the token's log-probability and the entropy.
  int k;
  int top_size;
  int list_size;
};

// A real call, because it stands in unrolled loops that seldom reach it.
inline __device__ __noinline__ bool HasWeight(Weigher weigher, float value) {
  return weigher.Weight(value) > 0;
}

// Gathers a set of keys that fits in block 0, and includes the first `count` of those from `floor`
// up whose value `accepts` holds for. Returns the size of that set.
template <typename RowType, typename Accepts>
__device__ int GatherFirst(Selector<RowType>& selector, Key floor, int count, Accepts accepts) {
  Key cut = selector.Estimate(floor, selector.GroupsFor(count));
  // A loop, so that the long code of Gather appears once.
#pragma unroll 1
  for (bool exact = false;; exact = true) {
    const int found = selector.Gather(cut, accepts);
    if (exact || (found <= selector.capacity() && (found >= count || cut == floor))) return found;
    cut = selector.CutRow(found < count ? floor : cut, count, accepts);
  }
}

// Sorts distinct keys in shared memory, largest first. It starts and ends with a barrier.
__device__ inline void SortKeys(Key* keys, int count) {
  __syncthreads();
  if (count <= kFew) {
    const Key key = keys[min(Thread(), count - 1)];
    int rank = 0;
    if (Thread() < count) {
#pragma unroll 8
      for (int i = 0; i < count; ++i) rank += keys[i] > key ? 1 : 0;
    }
    __syncthreads();
    if (Thread() < count) keys[rank] = key;
    __syncthreads();
    return;
  }
  // A bitonic network in which every exchange points the same way, so the keys that a power of two
  // would add need not exist.
  for (int run = 1; run < count; run *= 2) {
    for (int stride = run; stride > 0; stride /= 2) {
      for (int pair = Thread();; pair += kThreads) {
        const int first = 2 * pair - (pair & (stride - 1));
        if (first >= count) break;
        const int second = first ^ (stride == run ? 2 * run - 1 : stride);
        if (second >= count) continue;
        const Key a = keys[first];
        const Key b = keys[second];
        keys[first] = max(a, b);
        keys[second] = min(a, b);
      }
      __syncthreads();
    }
  }
}

// Serves the row of a cluster. The second launch's rows are good ones, which have their token.
template <typename RowType>
__device__ __forceinline__ void Report(const SampleArgs& args, Selector<RowType>& selector, bool second_launch) {
  const RowParams& params = selector.scratch.params;
  RowResult& result = args.results[selector.RowIndex()];
  const bool leads = Thread() == 0 && Team::rank() == 0;

  // Survey.
  selector.StartSurvey(
      args,
      [&](const RowParams& row) {
        const Duties duties(row, second_launch);
        return duties.k > 0 ? duties.shortlisted() : duties.listed();
      },
      [&](const RowParams& row) { return !second_launch && UsesEdits(row); });
  if (Thread() == kThreads - 1) selector.scratch.first_word = FirstWord(params);
  const Duties duties(params, second_launch);
  const RowStatus judged = selector.FinishSurvey(args.kind);
  if (leads && !second_launch) result.status = StatusFor(params, judged);
  if (leads && (judged != RowStatus::kOk || params.task == RowTask::kTop)) result.token = -1;
  if (StatusFor(params, judged) != RowStatus::kOk) return;
  const float max_value = selector.max_value();

  // The raw distribution, while the row is still in the cache.
  Totals totals;
  if (duties.raw) {
    const Key floor = Floor(args.kind).Under(max_value);
    totals = AddUp<true>(selector.team,
                         selector.row.template Sum<true>(Weigher(args.kind, max_value), floor));
  }

  // The filters and the draw. From here on, only block 0 is left if there are candidates.
  Shortlist list = {CutAtMass(args.kind)};
  const Weigher weigher(args.kind, max_value, params.temperature, params.min_p);
  Key token = 0;
  if (duties.draws || duties.processed) {
    const Key floor = Floor(args.kind, params.temperature, params.min_p).Under(max_value);
    const int wanted = duties.shortlisted();
    // The raw top n may include tokens that the options leave no weight.
    list = MakeShortlist(selector, duties.raw && duties.top_size > 0 ? list.cut : floor, wanted,
                         selector.GroupsFor(wanted));
    if (list.candidates > 0 && !selector.Concentrate(list.candidates)) return;
    list.cut = max(list.cut, floor);
    CutAtTopK(selector, list, duties.k, /*always=*/duties.processed);
    if (duties.draws) token = DrawFrom(selector, list, duties.k, weigher);
  }
  if (duties.processed) {
    totals =
        list.candidates > 0
            ? KeptSet<RowType, false>(selector, weigher, list.candidates).Find(args.kind, list.cut)
            : KeptSet<RowType, true>(selector, weigher).Find(args.kind, list.cut);
  }

  // The token's results.
  const Weigher reported = duties.raw ? Weigher(args.kind, max_value) : weigher;
  if (leads && params.task != RowTask::kTop) {
    if (!duties.draws) token = selector.row.KeyOfToken(second_launch ? result.token : params.token);
    if (!second_launch) result.token = selector.row.TokenOf(token);
    if (duties.processed && WantsKeptSet(params)) result.kept_count = totals.count;
    if (duties.logprobs) {
      const bool possible = duties.raw || IsKept(weigher, list.cut, token);
      result.logprob = possible ? Logprob(reported, totals, ValueOf(token)) : -INFINITY;
    }
  }
  // Another warp does this meanwhile.
  if (duties.logprobs && Thread() == kThreads - 1 && Team::rank() == 0) {
    result.entropy = Entropy(reported, totals);
  }

  // The lists.
  if (duties.listed() == 0) return;
  const Key floor = duties.processed ? list.cut : CutAtMass(args.kind);
  int count = list.candidates;
  __syncthreads();
  if (count == 0 && judged == RowStatus::kOk) {
    count = GatherFirst(selector, floor, duties.listed(), [&](float value) {
      return !duties.processed || HasWeight(weigher, value);
    });
    selector.Concentrate(count);
  }
  if (Team::rank() > 0) return;
  Key* keys = selector.candidates;
  if (duties.processed) {
    for (int i = Thread(); i < count; i += kThreads) {
      if (!IsKept(weigher, floor, keys[i])) keys[i] = i;  // Distinct, and below any floor.
    }
  }
  if (count > 0) SortKeys(keys, count);
#pragma unroll 1
  for (int i = Thread(); i < duties.listed(); i += kThreads) {
    TokenLogprob place = {-1, -INFINITY};
    if (i < count && keys[i] >= floor) {
      const float value = ValueOf(keys[i]);
      place = {selector.row.TokenOf(keys[i]),
               params.task == RowTask::kTop ? value : Logprob(reported, totals, value)};
    }
    if (i < duties.top_size) args.top[selector.RowIndex() * args.top_stride + i] = place;
    if (i < duties.list_size) args.lists[params.first_listed + i] = place;
  }
}

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_REPORT_CUH_
