// The totals of a row's distribution, and the exact edge of its top-p nucleus.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_KEPT_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_KEPT_CUH_

#include "kernels/sampling/cuda_select.cuh"
#include "kernels/sampling/report.h"

namespace warpline::kernels::sampling {

// Adds up every thread's totals, over the cluster or over block 0 alone. A block barrier must come
// between this and the next use of the inboxes.
template <bool kWholeCluster>
__device__ Totals AddUp(Team& team, const Totals& own) {
  constexpr int kFields = 3;
  static_assert(kFields * kWarps * kMaxClusterBlocks <= kGroups);
  const int warps = kWholeCluster ? kWarps * Team::size() : kWarps;
  const uint64_t fields[kFields] = {WarpSum(own.mass), WarpSum(own.depth),
                                    WarpSum(static_cast<uint32_t>(own.count))};
  const uint64_t* inbox = team.inbox();
  uint64_t* places = team.inbox() + (Team::rank() * kWarps + Warp()) * kFields;
  for (int i = 0; i < kFields; ++i) {
    if (kWholeCluster && Lane() < Team::size()) team.Send(Lane(), places + i, fields[i]);
    if (!kWholeCluster && Lane() == 0) places[i] = fields[i];
  }
  if constexpr (kWholeCluster) {
    team.Receive(warps * kFields);
  } else {
    __syncthreads();
  }
  uint64_t sums[kFields] = {};
#pragma unroll 1
  for (int warp = Lane(); warp < warps; warp += 32) {
    for (int i = 0; i < kFields; ++i) sums[i] += inbox[warp * kFields + i];
  }
  return {WarpSum(sums[0]), WarpSum(sums[1]),
          static_cast<int32_t>(WarpSum(static_cast<uint32_t>(sums[2])))};
}

// Finds the tokens that can be drawn. With kWholeRow, every block of the cluster takes part, and
// each gets the same answers. Otherwise block 0 does, and its `candidates` include them all.
template <typename RowType, bool kWholeRow>
class KeptSet {
 public:
  __device__ KeptSet(Selector<RowType>& selector, const Weigher& weigher, int candidates = 0)
      : selector_(selector), weigher_(weigher), candidates_(candidates) {}

  // Raises `cut`, which top-k made, to the edge of the nucleus. Returns the totals of what is left.
  __device__ Totals Find(InputKind kind, Key& cut) {
    const RowParams& params = selector_.scratch.params;
    // A loop, so that the long code of Sum appears once.
#pragma unroll 1
    for (bool done = params.top_p >= 1;; done = true) {
      __syncthreads();
      const Totals totals = Sum(cut);
      if (done) return totals;
      const uint64_t limit = NucleusLimit(params.top_p, totals.mass);
      // Tokens this light cannot outweigh what top-p drops, even if every token is one of them.
      const float light = (totals.mass - limit) * 0x1p-40F / totals.count;
      cut =
          CutAtMassOf(limit, max(cut, Floor(kind, params.temperature, light).Under(weigher_.max)));
    }
  }

 private:
  static constexpr int kBits = 8;
  static_assert(1 << kBits == kThreads);

  // Shared memory adds only 32 bits atomically, so a mass is two words and a carry.
  struct alignas(16) Bin {
    uint32_t low;
    uint32_t high;
    uint32_t count;
    uint32_t unused;
  };
  static_assert(kThreads * sizeof(Bin) == kBins * sizeof(uint32_t));

  __device__ Totals Sum(Key cut) {
    Totals own;
    if constexpr (kWholeRow) {
      own = selector_.row.Sum(weigher_, cut);
    } else {
      ForEachKey(cut, [&](Key key) { own.Add(weigher_, ValueOf(key), key >= cut); });
    }
    return AddUp<kWholeRow>(selector_.team, own);
  }

  // Calls `visit` with this thread's share of some keys, which include all those from `cut` up.
  template <typename Visit>
  __device__ void ForEachKey(Key cut, Visit visit) {
    if constexpr (kWholeRow) {
      selector_.template ForEachListedKey<2>(selector_.ListSegments(cut), visit);
    } else {
#pragma unroll 1
      for (int i = Thread(); i < candidates_; i += kThreads) visit(selector_.candidates[i]);
    }
  }

  __device__ static bool InCluster() { return kWholeRow && Team::size() > 1; }
  __device__ static void Sync() { InCluster() ? Team::Sync() : __syncthreads(); }

  // The cut after the first token with which the mass reaches `limit`. That token is not below
  // `low`. Each round weighs the keys from `low` to `top` in bins, and keeps the bin that holds it.
  __device__ Key CutAtMassOf(uint64_t limit, Key low) {
    auto* bins = reinterpret_cast<Bin*>(selector_.scratch.histogram.bins);
    uint64_t point = limit - 1;
    for (Key top = MakeKey(weigher_.max, 0);;) {
      const int shift = max(0, 64 - __clzll(top - low) - kBits);
      ForEachKey(low, [&](Key key) {
        if (key < low || key > top) return;
        const uint64_t weight = weigher_.Weight(ValueOf(key));
        if (weight == 0) return;
        Bin& bin = bins[(top - key) >> shift];
        const uint32_t before = atomicAdd(&bin.low, static_cast<uint32_t>(weight));
        const uint32_t high = (weight + before) >> 32;
        if (high != 0) atomicAdd(&bin.high, high);
        atomicAdd(&bin.count, 1);
      });
      Sync();
      uint64_t mass = 0;
      uint32_t count = 0;
      for (int rank = 0; rank < (kWholeRow ? Team::size() : 1); ++rank) {
        const Bin* own = bins + Thread();
        const Bin bin = InCluster() ? *Team::Theirs(own, rank) : *own;
        mass += uint64_t{bin.high} << 32 | bin.low;
        count += bin.count;
      }
      Sync();
      bins[Thread()] = {};
      Ruler<uint64_t, 1> ruler;
      ruler.Lay(selector_.scratch.masses, {mass});
      const Hit<uint64_t> hit = ruler.Find(selector_.scratch.masses, point);
      point = hit.offset;
      top -= static_cast<Key>(hit.index) << shift;
      low = top - min(top - low, (Key{1} << shift) - 1);
      if (__syncthreads_or(Thread() == hit.index && count == 1) != 0) return low;
    }
  }

  Selector<RowType>& selector_;
  const Weigher& weigher_;
  const int candidates_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_KEPT_CUH_
