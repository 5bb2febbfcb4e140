// Finding a row's first k tokens without sorting it.
//
// The blocks pool the maxima of 512 groups of segments. The k-th largest of those is at or below
// the k-th largest token, and few more than k tokens reach it. These candidates are gathered in one
// block. When they do not fit, the whole cluster narrows the cut by histograms of the row instead.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_SELECT_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_SELECT_CUH_

#include "kernels/sampling/cuda_row.cuh"

namespace warpline::kernels::sampling {

inline constexpr int kGroups = 512;
inline constexpr int kGroupsEach = kGroups / kThreads;
inline constexpr int kBinBits = 10;
inline constexpr int kBinsEach = (1 << kBinBits) / kThreads;

// So many candidates fit in a warp.
inline constexpr int kFew = 128;

// Above this k nearly every group holds one of the first k tokens, so groups shrink to one segment.
inline constexpr int kLargestKForWholeGroups = 1024;

// A block's fixed shared memory.
struct Scratch {
  uint64_t barriers[2];
  union {
    uint32_t param_words[sizeof(RowParams) / 4];
    RowParams params;
  };
  uint64_t first_word;
  uint64_t warp_ranges[kWarps];
  RulerScratch<uint32_t> counts;
  RulerScratch<uint64_t> masses;
  alignas(16) uint32_t bins[1 << kBinBits];  // Zero between selections.
  int listed[2];                             // For the first and the second list of segments.
  int gathered;
};

// Where the arrays of a block's dynamic shared memory start, in bytes. The candidates are first.
struct Layout {
  static Layout For(int vocabulary, const Plan& plan) {
    const int tiles = MaxTiles(vocabulary);
    const int segments = (tiles + plan.blocks_per_row - 1) / plan.blocks_per_row * 32;
    Layout layout = {.candidates = plan.candidates,
                     .inbox_words = std::max(kGroups + kMaxBlocksPerRow, tiles)};
    layout.inboxes = layout.candidates * sizeof(Key);
    layout.maxima = layout.inboxes + 2 * layout.inbox_words * sizeof(uint64_t);
    layout.live = layout.maxima + segments * sizeof(float);
    layout.end = layout.live + segments * sizeof(uint16_t);
    return layout;
  }

  int candidates;
  int inbox_words;
  int inboxes;
  int maxima;
  int live;
  int end;
};

// Returns a cut from `low` to `high` that keeps between k and k + `slack` keys, or 0 if there are
// fewer than k. `for_each(low, high, visit)` visits this thread's keys in a range. With
// kWholeCluster, the keys of all blocks count.
template <bool kWholeCluster, typename ForEach>
__device__ Key Select(Scratch& scratch, Key low, Key high, uint32_t k, uint32_t slack,
                      ForEach for_each) {
  while (true) {
    const int shift = max(0, 64 - kBinBits - __clzll(high - low));
    for_each(low, high, [&](Key key) { atomicAdd(&scratch.bins[(high - key) >> shift], 1); });
    const bool remote = kWholeCluster && Team::size() > 1;
    remote ? Team::Sync() : __syncthreads();
    Ruler<uint32_t, kBinsEach> bins;
    bins.Lay(scratch.counts, [&](int bin) {
      if (!remote) return scratch.bins[bin];
      uint32_t count = 0;
#pragma unroll 4
      for (int block = 0; block < Team::size(); ++block) {
        count += *static_cast<uint32_t*>(__cluster_map_shared_rank(&scratch.bins[bin], block));
      }
      return count;
    });
    if (remote) Team::Sync();
    for (int i = 0; i < kBinsEach; ++i) scratch.bins[Thread() * kBinsEach + i] = 0;
    const Hit<uint32_t> hit = bins.Find(scratch.counts, k - 1);
    if (bins.length() < k) return 0;
    high -= static_cast<Key>(hit.index) << shift;
    low = max(low, high + 1 - (Key{1} << shift));
    k = hit.offset + 1;
    if (hit.amount - k <= slack) return low;
  }
}

// A row, and the cluster that works on it. Survey comes first.
template <typename Element>
class Selector {
 public:
  __device__ Selector(const SampleArgs& args, const Layout& layout, Scratch& scratch, char* memory)
      : scratch(scratch),
        team(scratch.barriers, reinterpret_cast<uint64_t*>(memory + layout.inboxes),
             layout.inbox_words),
        row(args, RowIndex(), reinterpret_cast<float*>(memory + layout.maxima),
            reinterpret_cast<uint16_t*>(memory + layout.live)),
        candidates(reinterpret_cast<Key*>(memory)),
        capacity_(layout.candidates) {}

  __device__ static int64_t RowIndex() { return Team::Share(blockIdx.x); }

  // Makes the first pass, and pools what the blocks found. Loads scratch.params on the way, and
  // takes the k for which to choose groups from them with `top_k`.
  template <typename TopK>
  __device__ RowStatus Survey(const SampleArgs& args, TopK top_k) {
    // The parameters may be in host memory. They are not needed until after the pass.
    const bool carries = Thread() < sizeof(RowParams) / 4;
    const auto* words = reinterpret_cast<const uint32_t*>(args.params + RowIndex());
    const uint32_t param_word = carries ? words[Thread()] : 0;
    for (int i = 0; i < kBinsEach; ++i) scratch.bins[Thread() * kBinsEach + i] = 0;
    if (Thread() == 0) scratch.listed[0] = scratch.listed[1] = scratch.gathered = 0;
    const Range found = row.Scan();
    if (Lane() == 0) scratch.warp_ranges[Warp()] = BitCast<uint64_t>(found);
    if (carries) scratch.param_words[Thread()] = param_word;
    __syncthreads();
    Team::Meet();

    // Three jobs, which in a large cluster fall to different warps.
    const int own_groups = Team::Share(kGroups);
    for (int group = Thread(); group < own_groups; group += kThreads) {
      const Key key = GroupKey(group, own_groups, top_k(scratch.params));
      uint64_t* place = team.inbox() + Team::rank() * own_groups + group;
      for (int to = 0; to < Team::size(); ++to) team.Send(to, place, key);
    }
    if (Warp() == kWarps - 1) {
      const Range own = BitCast<Range>(scratch.warp_ranges[Lane() % kWarps]).OverWarp();
      if (Lane() < Team::size()) {
        team.Send(Lane(), team.inbox() + kGroups + Team::rank(), BitCast<uint64_t>(own));
      }
    }
    if (Thread() == kThreads - 64) scratch.first_word = FirstWord(scratch.params);

    const uint64_t* inbox = team.Receive(kGroups + Team::size());
    for (int i = 0; i < kGroupsEach; ++i) groups_[i] = inbox[Thread() + i * kThreads];
    range_ = BitCast<Range>(inbox[kGroups + (Lane() & (Team::size() - 1))]).OverWarp();
    return Judge(args.kind, range_.bottom == Range::kNegative ? -1 : 0, max_value());
  }

  __device__ float max_value() const { return FromOrdered(range_.top); }

  // A cut, at or above `floor`, that a few more than k tokens reach. Up to kFew it is certain to
  // keep the first k. Beyond, it is closer, and misses some of them in about one row in 4,000.
  __device__ Key Estimate(Key floor, int k) {
    if (k > kFew) {
      const float groups = min(kGroups, (row.vocabulary() + kSegment - 1) / kSegment);
      const float share =
          k > kLargestKForWholeGroups ? row.vocabulary() * (1.0F / kSegment) : groups;
      const float chance = 1 - __expf(-__fdividef(k, share));
      k = min(k,
              static_cast<int>(groups * chance + 3.5F * sqrtf(groups * chance * (1 - chance))) + 1);
    }
    const Key low = max(floor, CutAt(FromOrdered(range_.bottom)));
    return max(floor, Select<false>(scratch, low, top(), k, /*slack=*/6,
                                    [&](Key from, Key to, auto visit) {
                                      for (const Key key : groups_) {
                                        if (key >= from && key <= to) visit(key);
                                      }
                                    }));
  }

  // The cut, at or above `floor`, that keeps exactly the first k tokens. At most once.
  __device__ Key CutRow(Key floor, int k) {
    const int listed = row.ListSegments(floor, scratch.listed[0]);
    return max(floor, Select<true>(scratch, floor, top(), k, 0, [&](Key from, Key to, auto visit) {
                 row.ForEachListed(listed, from, to, visit);
               }));
  }

  // Finds the keys at or above `cut`, and returns how many the cluster has. At most once.
  __device__ int Gather(Key cut) {
    row.ForEachListed(row.ListSegments(cut, scratch.listed[1]), cut, top(), [&](Key key) {
      const int slot = atomicAdd(&scratch.gathered, 1);
      if (slot < capacity_) candidates[slot] = key;
    });
    __syncthreads();
    if (Team::size() == 1) return scratch.gathered;
    if (Thread() < Team::size()) team.Send(Thread(), team.inbox() + Team::rank(), scratch.gathered);
    const uint64_t* counts = team.Receive(Team::size());
    const uint32_t count = Lane() < Team::size() ? counts[Lane()] : 0;
    first_slot_ = WarpSum(Lane() < Team::rank() ? count : 0);
    return WarpSum(count);
  }

  __device__ int capacity() const { return capacity_; }

  // Moves the `count` gathered keys, which fit, to the `candidates` of block 0. Returns whether
  // this is that block; the others have nothing left to do.
  __device__ bool Concentrate(int count) {
    if (Team::rank() == 0) {
      if (Team::size() > 1) team.Receive(count - scratch.gathered);
      return true;
    }
    for (int i = Thread(); i < scratch.gathered; i += kThreads) {
      team.Send(0, candidates + first_slot_ + i, candidates[i]);
    }
    return false;
  }

  // The cut, at or above `floor`, that keeps exactly the first k of block 0's candidates.
  __device__ Key CutCandidates(int count, Key floor, int k) {
    return max(floor, Select<false>(scratch, floor, top(), k, 0, [&](Key from, Key to, auto visit) {
#pragma unroll 2
                 for (int i = Thread(); i < count; i += kThreads) {
                   if (candidates[i] >= from && candidates[i] <= to) visit(candidates[i]);
                 }
               }));
  }

  Scratch& scratch;
  Team team;
  const Row<Element> row;
  Key* const candidates;

 private:
  __device__ Key top() const { return MakeKey(max_value(), 0); }

  // A key that some token of the group reaches. It names the end of the segment with the group's
  // maximum, so that even among equal values, groups rank by position as tokens do.
  __device__ Key GroupKey(int group, int stride, int k) const {
    const int segments = row.own_segments();
    if (k == 0 || group >= segments) return 0;
    int best = group;
    float value = row.maximum(best);
    if (k > kLargestKForWholeGroups) {
      best += group % ((segments - group + stride - 1) / stride) * stride;
      value = row.maximum(best);
    } else {
      constexpr int kAtOnce = 8;
#pragma unroll 1
      for (int first = group; first < segments; first += kAtOnce * stride) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int segment = first + i * stride;
          const float other = segment < segments ? row.maximum(segment) : value;
          best = other > value ? segment : best;
          value = fmaxf(value, other);
        }
      }
    }
    return MakeKey(value, row.SegmentStart(best) + kSegment - 1);
  }

  int capacity_;
  Key groups_[kGroupsEach];
  Range range_;
  int first_slot_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_SELECT_CUH_
