// Finding a row's first k tokens without sorting it.
//
// The blocks pool the maxima of 512 groups of segments. The k-th largest of those is at or below
// the k-th largest token, and few more than k tokens reach it. These candidates are gathered in one
// block. When they do not fit, the whole cluster narrows the cut by histograms of the row instead.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_SELECT_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_SELECT_CUH_

#include <cstddef>

#include "kernels/sampling/cuda_few.cuh"
#include "kernels/sampling/cuda_histogram.cuh"
#include "kernels/sampling/cuda_kernels.h"
#include "kernels/sampling/cuda_relay.cuh"
#include "kernels/sampling/cuda_row.cuh"

namespace warpline::kernels::sampling {

inline constexpr int kGroupsEach = kGroups / kThreads;

// Each list that a kernel makes has its own counter, so that none has to be reset.
inline constexpr int kLists = 16;

// A block's fixed shared memory.
struct Scratch {
  uint64_t barriers[2];
  union {
    uint32_t param_words[sizeof(RowParams) / 4];
    RowParams params;
  };
  uint64_t first_word;
  Key kth;
  Totals warp_totals[kWarps];
  union {
    uint64_t unset;
    Distribution reported;
  };
  uint64_t warp_ranges[kWarps];
  RulerScratch<uint64_t> masses;
  Histogram histogram;
  int list_sizes[kLists];
};

// Word number Thread() of the row's parameters, for the threads that have one.
__device__ inline uint32_t ParamWordOf(const SameDraw& same) {
  const int field = Thread() / 2 * sizeof(uint64_t);
  const SameDraw::Numbers numbers = field == offsetof(RowParams, seed)   ? same.seeds
                                    : field == offsetof(RowParams, step) ? same.steps
                                                                         : SameDraw::Numbers{};
  const uint64_t key = same.params.row_key + (same.keys_by_row ? Deal::row() : 0);
  uint32_t word = reinterpret_cast<const uint32_t*>(&same.params)[Thread()];
  if (field == offsetof(RowParams, row_key)) word = key >> Thread() % 2 * 32;
  if (numbers.data == nullptr) return word;
  return reinterpret_cast<const uint32_t*>(numbers.data +
                                           Deal::row() * numbers.stride)[Thread() % 2];
}

// What a row needs of the first pass.
struct Survey {
  int k;                     // Groups are chosen for the first k tokens, or not at all for 0.
  bool use_edits = true;     // Whether an edited row gets its mask and edits.
  bool sums_spans = false;   // With Spans::kIfAsked.
  bool quad_groups = false;  // Whether a group is four tokens. See WantsQuadGroups.
};

struct AnyValue {
  __device__ bool operator()(float /*value*/) const { return true; }
};

// A row, and the blocks that work on it. The survey comes first.
template <typename RowType>
class Selector {
 public:
  __device__ Selector(const SampleArgs& args, const Launch& launch, Scratch& scratch, char* memory)
      : Selector(args, launch.layout, scratch, memory,
                 BaseOfArrays(launch.layout, launch.relay, memory)) {}

  // Makes the first pass, and sends the other blocks what this one found. Loads scratch.params on
  // the way, and calls `survey_for` once with them, to get the Survey. Returns false for a
  // scout, which has nothing left to do.
  template <Spans kSpans, bool kLoadsAhead, typename SurveyFor>
  __device__ bool StartSurvey(const SampleArgs& args, const Launch& launch, SurveyFor survey_for) {
    // Other rows do not need their parameters until the pass is over.
    constexpr bool kWaits = kSpans == Spans::kIfAsked || RowType::kIsEdited;
    const bool carries = Thread() < sizeof(RowParams) / 4;
    const Leg leg = LegOf(launch.relay);
    AwaitEarlierKernel();
    uint32_t param_word = 0;
    if (carries) {
      param_word = kSpans == Spans::kNever && args.params == nullptr
                       ? ParamWordOf(launch.same)
                       : reinterpret_cast<const uint32_t*>(args.params + Deal::row())[Thread()];
    }
    ClearBins(scratch.histogram);
    if (Thread() < kLists) scratch.list_sizes[Thread()] = 0;
    if constexpr (kWaits) row.PrefetchStart();
    if constexpr (RowType::kIsEdited) {
      Follow(launch.edits);
      Follow(launch.masks);
      row.ClearEditor();
    }
    // A cluster barrier invalidates L1, so wait on it before loading the row.
    Team::Meet();
    Survey survey = {};
    if constexpr (kWaits) {
      if (carries) scratch.param_words[Thread()] = param_word;
      __syncthreads();
      survey = survey_for(scratch.params);
    }
    if constexpr (RowType::kIsEdited) row.ConfigureEditor(survey.use_edits);
    const bool sums_spans = kSpans == Spans::kRaw || survey.sums_spans;
    Range found =
        row.template Scan<kSpans, kLoadsAhead>(leg != Leg::kFinish, sums_spans, team, spans);
    if (leg == Leg::kFinish) found = TakeOver(launch.relay, launch.layout, spans);
    if (Lane() == 0) scratch.warp_ranges[Warp()] = BitCast<uint64_t>(found);
    if (carries && !kWaits) scratch.param_words[Thread()] = param_word;
    __syncthreads();

    const Range own = BitCast<Range>(scratch.warp_ranges[Lane() % kWarps]).OverWarp();
    if (leg == Leg::kScout) {
      HandOver(launch.relay, launch.layout, row, own, sums_spans ? spans : nullptr);
      return false;
    }
    if (Thread() < Team::size()) {
      team.Send(Thread(), team.inbox() + kGroups + Team::rank(), BitCast<uint64_t>(own));
    }
    if constexpr (!kWaits) survey = survey_for(scratch.params);
    const bool gets_spans = sums_spans && Team::rank() == 0;
    span_words_ = gets_spans ? row.tiles() * SpanMessage::kWords : 0;
    const int k = survey.k;
    has_groups_ = k > 0;
    has_quad_groups_ = survey.quad_groups;
    if (!has_groups_) return true;

    // In a large cluster several threads work out each group, and share the sending.
    const int own_groups = Team::Share(kGroups);
    const int first_group = Thread() & (own_groups - 1);
    uint64_t* places = team.inbox() + Team::rank() * own_groups;
    Key key = 0;
#pragma unroll
    for (int i = 0; i < kGroupsEach; ++i) {
      const uint32_t slot = Thread() + i * kThreads;
      const int group = slot & (own_groups - 1);
      if (i == 0 || group != first_group) key = GroupKey(group, own_groups, k);
      team.Send(slot * Team::size() / kGroups, places + group, key);
    }
    return true;
  }

  // Waits for the other blocks' findings.
  __device__ RowStatus FinishSurvey(InputKind kind) {
    const uint64_t* inbox = team.Receive((has_groups_ ? kGroups : 0) + Team::size() + span_words_);
    for (int i = 0; i < kGroupsEach; ++i) groups_[i] = inbox[Thread() + i * kThreads];
    range_ = BitCast<Range>(inbox[kGroups + (Lane() & (Team::size() - 1))]).OverWarp();
    return Judge(kind, range_.bottom == Range::kNegative ? -1 : 0, max_value());
  }

  __device__ float max_value() const { return FromOrdered(range_.top); }

  // How many groups should pass an estimate for k tokens, or 0 if groups cannot tell. Up to kFew
  // the estimate is sure to keep the first k. Beyond, it is closer, and fails one row in 4,000.
  __device__ int GroupsFor(int k) const {
    if (k <= kFew) return k;
    if (k >= capacity_) return 0;
    // A group misses all of the first k by a Poisson chance. The margin is 3.5 deviations.
    const float segments = row.vocabulary() * (1.0F / kSegment);
    const float groups = fminf(kGroups, segments);
    const float small_groups = has_quad_groups_ ? row.vocabulary() * 0.25F : segments;
    const float miss = __expf(-__fdividef(k, k > kLargestKForWholeGroups ? small_groups : groups));
    if (k > kLargestKForWholeGroups && miss < 0.1F) return 0;
    const float expected = groups * (1 - miss);
    return min(k, static_cast<int>(expected + 3.5F * sqrtf(expected * miss)) + 1);
  }

  // A cut, at or above `floor`, that so many groups pass, or a few more.
  __device__ Key Estimate(Key floor, int groups) {
    const Key low = has_quad_groups_ ? floor : max(floor, CutAt(FromOrdered(range_.bottom)));
    const Key cut = Select<false>(low, groups, /*slack=*/6, [&](auto count) {
      for (const Key key : groups_) count(key);
    });
    // Gather tests four tokens against one bar.
    return max(floor, cut & ~Key{3});
  }

  // Lists the segments that may reach `cut`, in place of the last list, and returns how many.
  __device__ int ListSegments(Key cut) { return row.ListSegments(cut, NewList()); }

  // Calls `visit` with each of this thread's keys in the `listed` segments.
  template <int kDepth, typename Visit>
  __device__ void ForEachListedKey(int listed, Visit visit) const {
    row.template ForEachListed<kDepth>(listed, [&](const auto& starts, const auto& values) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) visit(MakeKey(values[i][j], starts[i] + j));
      }
    });
  }

  // The cut, at or above `floor`, that keeps exactly the first k tokens. Here and in Gather, only
  // tokens count whose value `accepts` holds for.
  template <typename Accepts = AnyValue>
  __device__ Key CutRow(Key floor, int k, Accepts accepts = {}) {
    const int listed = ListSegments(floor);
    const auto for_each = [&](auto count) {
      ForEachListedKey<4>(listed, [&](Key key) { count(accepts(ValueOf(key)) ? key : 0); });
    };
    return max(floor, Select<true>(floor, k, /*slack=*/0, for_each));
  }

  // Finds the keys at or above `cut`, and returns how many the cluster has. If the cut falls inside
  // a quad, the rest of that quad's ties come too.
  template <typename Accepts = AnyValue>
  __device__ int Gather(Key cut, Accepts accepts = {}) {
    const int listed = ListSegments(cut);
    const Bar bar(cut);
    int& size = NewList();
    const auto collect = [&]<int kDepth>(const int (&starts)[kDepth], const auto& values) {
      const auto value = [&](int i) { return values[i / 4][i % 4]; };
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < 4 * kDepth; ++i) {
        if (value(i) >= bar.At(starts[i / 4]) && accepts(value(i))) bits |= 1U << i;
      }
      Append(bits, size, [&](int slot, uint32_t i) {
        const int start = Choose<kDepth>(i / 4, [&](int quad) { return starts[quad]; });
        const Key key = MakeKey(Choose<4 * kDepth>(i, value), start + i % 4);
        if (slot < capacity_) candidates[slot] = key;
      });
    };
    // A short list is all latency, so it gets the shorter code.
    if (listed <= 2 * kSegmentsAbreast) {
      row.template ForEachListed<2>(listed, collect);
    } else {
      row.template ForEachListed<4>(listed, collect);
    }
    __syncthreads();
    gathered_ = size;
    if (Team::size() == 1) return gathered_;
    if (Thread() < Team::size()) team.Send(Thread(), team.inbox() + Team::rank(), gathered_);
    const uint64_t* counts = team.Receive(Team::size());
    return SetGathered(gathered_, Lane() < Team::size() ? counts[Lane()] : 0);
  }

  // Notes that this block gathered `own` keys, and block number Lane() `theirs`. Returns the sum.
  __device__ int SetGathered(int own, uint32_t theirs) {
    gathered_ = own;
    first_slot_ = WarpSum(Lane() < Team::rank() ? theirs : 0);
    return WarpSum(theirs);
  }

  // A counter in shared memory, at zero.
  __device__ int& NewList() { return scratch.list_sizes[lists_++]; }

  __device__ int capacity() const { return capacity_; }

  // Moves the `count` gathered keys, which fit, to the `candidates` of block 0. Returns whether
  // this is that block; the others have nothing left to do.
  __device__ bool Concentrate(int count) {
    if (Team::rank() == 0) {
      if (Team::size() > 1) team.Receive(count - gathered_);
      return true;
    }
#pragma unroll 1
    for (int i = Thread(); i < gathered_; i += kThreads) {
      team.Send(0, candidates + first_slot_ + i, candidates[i]);
    }
    return false;
  }

  // Calls `visit` with arrays that together hold block 0's candidates, padded with zeros.
  template <typename Visit>
  __device__ void ForEachCandidate(int size, Visit visit) const {
    constexpr int kAtOnce = 6;
    // Neighbours in the list tend to share a tile, and so a counter. Lanes take them far apart.
    const int run = (size + 31) / 32 | 1;
    const int end = min((Lane() + 1) * run, size);
#pragma unroll 1
    for (int first = Lane() * run + Warp(); first < end; first += kAtOnce * kWarps) {
      Key keys[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        keys[i] = first + i * kWarps < end ? candidates[first + i * kWarps] : 0;
      }
      visit(keys);
    }
  }

  // The cut, at or above `floor`, that keeps exactly the first k of block 0's candidates.
  __device__ Key CutCandidates(int size, Key floor, int k) {
    const auto for_each = [&](auto count) {
      ForEachCandidate(size, [&](const auto& keys) {
        for (const Key key : keys) count(key);
      });
    };
    return max(floor, Select<false>(floor, k, /*slack=*/0, for_each));
  }

  Scratch& scratch;
  RowType row;
  Team team;
  Key* const candidates;
  SpanMessage* const spans;  // In block 0, after the survey.

 private:
  __device__ Selector(const SampleArgs& args, const Layout& layout, Scratch& scratch, char* memory,
                      char* arrays)
      : scratch(scratch),
        row(args, Deal::row(), reinterpret_cast<float*>(arrays + layout.maxima),
            reinterpret_cast<uint16_t*>(arrays + layout.live),
            {&scratch.params, layout.live > layout.edits,
             reinterpret_cast<SegmentEdits*>(arrays + layout.edits),
             reinterpret_cast<float*>(memory + layout.remembered)}),
        team(scratch.barriers, reinterpret_cast<uint64_t*>(memory + layout.inboxes),
             layout.inbox_words),
        candidates(reinterpret_cast<Key*>(memory)),
        spans(reinterpret_cast<SpanMessage*>(arrays + layout.spans)),
        capacity_(layout.candidates) {}

  // A key that some token of the group reaches. It names the end of the segment with the group's
  // maximum, so that even among equal values, groups rank by position as tokens do.
  __device__ Key GroupKey(int group, int stride, int k) const {
    constexpr int kAtOnce = 8;
    const int last = row.own_segments() - 1;
    int best = 0;
    float value = -INFINITY;
    if (k > kLargestKForWholeGroups && group <= last) {
      // The groups take their segments from all along the row.
      const int members = (last - group) * Team::size() / kGroups + 1;
      best = group + group % 32 * members / 32 * stride;
      value = row.maximum(best);
      if (has_quad_groups_) {
        float quad[1][4];
        row.template LoadQuads<Stage::kOwn>({row.SegmentStart(best) + group % 8 * 4}, quad);
        value = fmaxf(fmaxf(quad[0][0], quad[0][1]), fmaxf(quad[0][2], quad[0][3]));
      }
    } else {
#pragma unroll 1
      for (int first = group; first <= last; first += kAtOnce * stride) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int segment = first + i * stride <= last ? first + i * stride : first;
          best = row.maximum(segment) > value ? segment : best;
          value = fmaxf(value, row.maximum(segment));
        }
      }
    }
    return MakeKey(value, row.SegmentStart(best) + kSegment - 1);
  }

  template <bool kWholeCluster, typename ForEach>
  __device__ Key Select(Key low, uint32_t k, uint32_t slack, ForEach for_each) {
    Narrower<kWholeCluster> narrower(scratch.histogram, team, k, slack);
    return narrower.Cut(low >> 32, range_.top, row.tiles() * kTile - 1, for_each);
  }

  int capacity_;
  int lists_ = 0;
  bool has_groups_;
  bool has_quad_groups_;
  int span_words_;
  Key groups_[kGroupsEach];
  Range range_;
  int gathered_;    // By this block.
  int first_slot_;  // Of this block's candidates among all.
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_SELECT_CUH_
