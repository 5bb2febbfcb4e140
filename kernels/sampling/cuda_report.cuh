// A row that asks for more than a token: log-probabilities, entropy, its kept set or its best
// logits.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_REPORT_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_REPORT_CUH_

#include "kernels/sampling/cuda_draw.cuh"
#include "kernels/sampling/cuda_kept.cuh"
#include "kernels/sampling/report.h"

namespace warpline::kernels::sampling {

// What one launch does for one row.
struct Duties {
  // With Spans::kRaw, no row of the launch needs more than raw log-probabilities of logits. Most
  // duties are then constants, which makes a much quicker kernel.
  template <Spans kSpans>
  __device__ static Duties For(InputKind kind, const RowParams& row, const Launch& launch) {
    const bool second_launch = launch.second;
    Duties duties = {.draws = !second_launch && row.task == RowTask::kDraw};
    if constexpr (kSpans == Spans::kRaw) {
      duties.raw = duties.by_spans = true;
      duties.logprobs = row.task == RowTask::kScore || row.top_logprobs >= 0;
    } else {
      duties.ranks = row.task == RowTask::kTop;
      duties.raw = WantsLogprobs(row, LogprobsMode::kRaw) &&
                   second_launch == NeedsSecondLaunch(row, launch.defers_raw);
      duties.processed = !second_launch && NeedsKeptSet(row);
      duties.logprobs =
          duties.raw || (duties.processed && WantsLogprobs(row, LogprobsMode::kProcessed));
      duties.by_spans = duties.raw && kind == InputKind::kLogits;
      duties.list_size = second_launch ? 0 : max(row.list_size, 0);
    }
    duties.k = duties.draws || duties.processed ? EffectiveTopK(row) : 0;
    duties.top_size = duties.logprobs ? max(row.top_logprobs, 0) : 0;
    return duties;
  }

  __device__ int listed() const { return max(top_size, list_size); }

  // How many first tokens to gather before the draw. Those serve the lists too.
  __device__ int shortlisted() const { return k > 0 && raw ? max(k, top_size) : k; }

  bool draws;
  bool ranks;      // Lists logits, and has no token.
  bool raw;        // Sums the input's own distribution.
  bool by_spans;   // Does that in the first pass.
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
template <Spans kSpans, typename RowType>
__device__ __forceinline__ void Report(const SampleArgs& args, const Launch& launch,
                                       Selector<RowType>& selector) {
  const bool second_launch = launch.second;
  const InputKind kind =
      kSpans == Spans::kRaw || RowType::kIsEdited ? InputKind::kLogits : args.kind;
  const RowParams& params = selector.scratch.params;
  RowResult& result = args.results[Deal::row()];
  const bool leads = Thread() == 0 && Team::rank() == 0;

  // Survey.
  Duties duties = {};
  const bool goes_on = selector.template StartSurvey<kSpans, /*kLoadsAhead=*/!RowType::kIsEdited>(
      args, launch, [&](const RowParams& row) {
        duties = Duties::For<kSpans>(kind, row, launch);
        return Survey{.k = duties.k > 0 ? duties.shortlisted() : duties.listed(),
                      .use_edits = !second_launch && UsesEdits(row),
                      .sums_spans = duties.by_spans};
      });
  if (!goes_on) return;
  // What depends only on the parameters is worked out while the blocks' messages travel.
  if (Thread() == kThreads - 1 && duties.draws) selector.scratch.first_word = FirstWord(params);
  const int groups = selector.GroupsFor(duties.shortlisted());
  const Floor weightless(kind, params.temperature, params.min_p);
  const RowStatus judged = selector.FinishSurvey(kind);
  const RowStatus status = duties.ranks ? StatusFor(params, judged) : judged;
  if (leads && !second_launch) result.status = status;
  if (leads && (judged != RowStatus::kOk || duties.ranks)) result.token = -1;
  if (status != RowStatus::kOk) return;
  const float max_value = selector.max_value();

  // The raw distribution of probabilities, while the row is still in the cache.
  Totals totals;
  if (duties.raw && kind == InputKind::kProbs) {
    const Key floor = Floor(kind).Under(max_value);
    totals = AddUp<true>(selector.team, selector.row.Sum(Weigher(kind, max_value), floor));
  }

  // The filters.
  const Key least = weightless.Under(max_value);
  Shortlist list = {CutAtMass(kind)};
  const bool filters = duties.draws || duties.processed;
  if (filters) {
    // The raw top n may include tokens that the options leave no weight.
    list = MakeShortlist(selector, duties.raw && duties.top_size > 0 ? list.cut : least,
                         duties.shortlisted(), groups);
  }

  // Block 0 adds up the spans while the others' candidates travel.
  const Weigher weigher(kind, max_value, params.temperature, params.min_p);
  Weigher reported_weigher = duties.raw ? Weigher(kind, max_value) : weigher;
  if (duties.by_spans && Team::rank() == 0) {
    const int spans = selector.row.tiles();
    if (RowType::kIsEdited) reported_weigher.max = MaxOfSpans(selector.spans, spans);
    const Totals share = AddUpSpans(selector.spans, spans, reported_weigher);
    if (Lane() == 0) selector.scratch.warp_totals[Warp()] = share;
  }

  // The draw. From here on, only block 0 is left if there are candidates.
  Key token = 0;
  if (filters) {
    if (list.candidates > 0 && !selector.Concentrate(list.candidates)) return;
    list.cut = max(list.cut, least);
    CutAtTopK(selector, list, duties.k, /*always=*/duties.processed);
    if (duties.draws) token = DrawFrom(selector, list, duties.k, weigher);
  }
  if (duties.processed) {
    totals = list.candidates > 0
                 ? KeptSet<RowType, false>(selector, weigher, list.candidates).Find(kind, list.cut)
                 : KeptSet<RowType, true>(selector, weigher).Find(kind, list.cut);
  }

  // The token's results. The last warp has the least to do in a draw.
  const Distribution& reported = selector.scratch.reported;
  if (Team::rank() == 0 && !duties.ranks) {
    if (!duties.draws) __syncthreads();
    if (Warp() == kWarps - 1 && (duties.raw || duties.processed)) {
      Totals whole = totals;
      if (duties.by_spans) {
        const Totals share = Lane() < kWarps ? selector.scratch.warp_totals[Lane()] : Totals{};
        whole = {WarpSum(share.mass), WarpSum(share.depth)};
      }
      if (Lane() == 0) selector.scratch.reported = Distribution(reported_weigher, whole);
    }
    float value = 0;
    bool possible = true;
    if (leads) {
      const int position =
          duties.draws ? PositionOf(token)
                       : selector.row.PositionOfToken(second_launch ? result.token : params.token);
      if (duties.raw) {
        value = duties.draws && !RowType::kIsEdited ? ValueOf(token) : selector.row.RawAt(position);
      } else {
        value = duties.draws ? ValueOf(token) : selector.row.At(position);
        possible = IsKept(weigher, list.cut, MakeKey(value, position));
      }
      if (!second_launch) result.token = selector.row.TokenAt(position);
      if (duties.processed && WantsKeptSet(params)) result.kept_count = totals.count;
    }
    __syncthreads();
    if (duties.logprobs && leads) result.logprob = possible ? reported.Logprob(value) : -INFINITY;
    if (duties.logprobs && Thread() == kThreads - 1) result.entropy = reported.Entropy();
  }

  // The lists.
  if (duties.listed() == 0) return;
  const Key floor = duties.processed ? list.cut : CutAtMass(kind);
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
      place = {selector.row.TokenOf(keys[i]), duties.ranks ? value : reported.Logprob(value)};
    }
    if (i < duties.top_size) args.top[Deal::row() * args.top_stride + i] = place;
    if (i < duties.list_size) args.lists[params.first_listed + i] = place;
  }
}

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_REPORT_CUH_
