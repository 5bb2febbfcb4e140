// Drawing from thousands of candidates, which stay in the blocks that found them. One block would
// take longer to receive and count them all.
//
// The candidates are the tokens that reach an estimate, so the k-th is among the lowest. The blocks
// count their lowest in bins, and pool the counts to find the k-th's bin. Then they pool that bin's
// keys, together with each tile's mass above it.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_SPREAD_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_SPREAD_CUH_

#include "kernels/sampling/cuda_select.cuh"

namespace warpline::kernels::sampling {

// Every block of the cluster takes part, and each gets the same answers.
template <typename RowType>
class Spread {
 public:
  // Gathers the keys at or above `estimate`, in place of Selector::Gather.
  __device__ Spread(Selector<RowType>& selector, const Weigher& weigher, Key estimate)
      : selector_(selector), weigher_(weigher), low_(estimate >> 32) {
    // The bins reach from an eighth to a quarter of the way to the maximum.
    shift_ = max(0, 32 - __clz(Ordered(selector.max_value()) - low_) - 3 - kBits);
    int& size = selector.NewList();
    selector.row.ListByTile(estimate, selector.candidates, selector.capacity(), size);
    __syncthreads();
    own_ = size;
    if (own_ <= selector.capacity()) LoadAndCount(own_);
    __syncthreads();

    Team& team = selector.team;
    const uint64_t word = reinterpret_cast<uint64_t*>(selector.scratch.histogram.bins)[Lane()];
#pragma unroll
    for (int i = 0; i < kMaxClusterBlocks; i += kWarps) {
      const int to = Warp() + i;
      if (to < Team::size()) team.Send(to, team.inbox() + Team::rank() * 32 + Lane(), word);
    }
    if (Thread() < Team::size()) team.Send(Thread(), team.inbox() + kGroups + Team::rank(), own_);
    counts_ = team.Receive(33 * Team::size());
    const uint32_t theirs = counts_[kGroups + Lane() % kMaxClusterBlocks] * (Lane() < Team::size());
    count_ = selector.SetGathered(own_, theirs);
    complete_ = __all_sync(kAllLanes, theirs <= selector.capacity()) && count_ <= UINT16_MAX;
  }

  // Of all the blocks' candidates.
  __device__ int count() const { return count_; }

  // Returns the cut that keeps exactly the first k, or 0 if this way cannot tell. Call it once.
  __device__ Key CutAt(int k) {
    const Edge edge = FindEdge(k);
    __syncthreads();
    ClearBins(selector_.scratch.histogram);
    if (!complete_ || count_ < k || edge.size > kMostPooled) {
      // The other blocks may next add to block 0's bins, which must be clear by then.
      Team::Sync();
      return 0;
    }
    Team& team = selector_.team;
    const int tiles = selector_.row.tiles();
    uint64_t* masses = team.inbox();
    Key* pooled = masses + tiles;
    Key* own = pooled + edge.first_slot;
    int& own_size = selector_.NewList();
    const Key above = (Key{low_} + (Key{edge.bin + 1} << shift_)) << 32;
    const auto pool = [&](Key key) {
      if (BinOf(key) == edge.bin) own[atomicAdd(&own_size + threadIdx.y, 1)] = key;
    };
    const int own_tiles = selector_.row.own_tiles();
    if (own_tiles <= kWarps && own_ > 96 * own_tiles && !weigher_.logits) {
      // The block would wait for the warp with the most candidates, and a language model's first
      // tiles have hundreds. Weighing a whole tile of probabilities is quicker than that.
      selector_.row.SendTileMasses(team, weigher_, above);
#pragma unroll 2
      for (int i = Thread(); i < own_; i += kThreads) pool(selector_.candidates[i]);
    } else {
      SendMasses(above, pool);
    }
    __syncthreads();
    const int sent = own_size;
#pragma unroll 1
    for (int i = Thread(); i < sent * Team::size(); i += kThreads) {
      const int to = i & (Team::size() - 1);
      if (to != Team::rank()) team.Send(to, own + Team::Share(i), own[Team::Share(i)]);
    }
    team.Receive(tiles + edge.size - sent);
    masses_ = masses;
    return cut_ = AddFirst(pooled, edge, masses);
  }

  // Each tile's mass at or above `cut`, which is not below that of CutAt. After CutAt, that very
  // cut comes first.
  __device__ const uint64_t* MassesFrom(Key cut) const {
    if (cut == cut_) return masses_;
    SendMasses(cut, [](Key) {});
    return selector_.team.Receive(selector_.row.tiles());
  }

 private:
  // A block's counts are 32 words, of four 16-bit counts each.
  static constexpr int kBits = 7;
  static_assert(32 * kMaxClusterBlocks <= kGroups && kMaxCandidates <= UINT16_MAX);

  // The bin of the k-th key.
  struct Edge {
    uint32_t bin;
    uint32_t size;   // How many keys it has. Above kMostPooled if the k-th is above every bin.
    uint32_t place;  // How many of them are below the k-th.
    int first_slot;  // How many of them are in the blocks before this one.
  };

  // A key of 0 wraps around to far above the last bin.
  __device__ uint32_t BinOf(Key key) const {
    return (static_cast<uint32_t>(key >> 32) - low_) >> shift_;
  }

  // Turns the `count` positions that ListByTile left into keys, and counts them in bins.
  __device__ void LoadAndCount(int count) const {
    constexpr int kAtOnce = 4;
    Key* keys = selector_.candidates;
#pragma unroll 1
    for (int first = Thread(); first < count; first += kAtOnce * kThreads) {
      Key found[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t position = keys[first + i * kThreads < count ? first + i * kThreads : first];
        found[i] = MakeKey(selector_.row.RawAt(position), position);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const bool exists = first + i * kThreads < count;
        if (exists) keys[first + i * kThreads] = found[i];
        // Adding to a word of the lane's own, past the bins, is quicker than a branch.
        const uint32_t bin =
            exists & (BinOf(found[i]) < 1 << kBits) ? BinOf(found[i]) : (1 << kBits) + 2 * Lane();
        atomicAdd(selector_.scratch.histogram.bins + bin / 2, 1 << bin % 2 * 16);
      }
    }
  }

  // Each warp works it out for itself.
  __device__ Edge FindEdge(int k) const {
    // A lane adds up its word's bins two at a time: no sum carries over, since count_ fits 16 bits.
    // Loading words that no block sent is quicker than not loading them.
    uint2 pairs = {};
#pragma unroll
    for (int rank = 0; rank < kMaxClusterBlocks; ++rank) {
      const auto theirs = BitCast<uint2>(counts_[rank * 32 + Lane()]);
      const uint32_t exists = static_cast<uint32_t>(rank - Team::size()) >> 31;
      pairs = {pairs.x + theirs.x * exists, pairs.y + theirs.y * exists};
    }
    const uint32_t sizes[] = {pairs.x & 0xffff, pairs.x >> 16, pairs.y & 0xffff, pairs.y >> 16};
    // Places wrap around when the k-th lies before the lane's bins, and so fail the tests.
    uint32_t place = count_ - k - WarpPrefix(sizes[0] + sizes[1] + sizes[2] + sizes[3]);
    uint32_t found = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (place < sizes[i] && sizes[i] <= kMostPooled)
        found = (4 * Lane() + i) << 24 | sizes[i] << 12 | place;
      place -= sizes[i];
    }
    found = __reduce_or_sync(kAllLanes, found);
    const uint32_t bin = found >> 24;
    const auto* bins = reinterpret_cast<const uint16_t*>(counts_ + Lane() % kMaxClusterBlocks * 32);
    return {.bin = bin,
            .size = found == 0 ? ~0U : found >> 12 & 0xfff,
            .place = found & 0xfff,
            .first_slot = static_cast<int>(WarpSum(uint32_t{bins[bin]} * (Lane() < Team::rank())))};
  }

  // Sends every block the mass at or above `cut` of each of this block's tiles. Calls `visit`
  // with each of this block's keys, and with some zeros.
  template <typename Visit>
  __device__ void SendMasses(Key cut, Visit visit) const {
    const RowType& row = selector_.row;
    const Key* keys = selector_.candidates;
    for (int tile = Warp(); tile < row.own_tiles(); tile += kWarps) {
      uint64_t mass = 0;
      const auto [begin, end] = row.ListedOf(tile);
#pragma unroll 1
      for (int first = begin + Lane(); first < end; first += 64) {
        Key some[2];
        for (int i = 0; i < 2; ++i) some[i] = first + 32 * i < end ? keys[first + 32 * i] : 0;
        for (const uint64_t weight : WeightsOf(some, weigher_, cut)) mass += weight;
        for (const Key key : some) visit(key);
      }
      row.SendTileMass(selector_.team, tile, WarpSum(mass));
    }
  }

  // Adds the weights of the pooled keys from the k-th up to `masses`, and returns the k-th.
  __device__ Key AddFirst(const Key* pooled, const Edge& edge, uint64_t* masses) const {
    // The fewer the keys, the more threads share each one's comparisons.
    const int size = edge.size;
    const int shift = __clz(max(size, 32) - 1) - __clz(kThreads - 1);
    const int index = Thread() >> shift;
    const int helper = Thread() - (index << shift);
    const Key key = pooled[min(index, size - 1)];
    const uint64_t weight = weigher_.Weight(ValueOf(key));
    uint32_t below = 0;
#pragma unroll 1
    for (int first = helper * 8; first < size; first += 8 << shift) {
#pragma unroll
      for (int i = 0; i < 8; ++i) below += (pooled[first + i] < key) & (first + i < size);
    }
    below = SumOverNeighbours(below, shift);
    Key& kth = selector_.scratch.kth;
    if (helper == 0 && index < size && below >= edge.place) {
      if (below == edge.place) kth = key;
      // Shared memory adds only 32 bits atomically.
      auto* halves = reinterpret_cast<uint32_t*>(masses + PositionOf(key) / kTile);
      const uint32_t before = atomicAdd(halves, static_cast<uint32_t>(weight));
      atomicAdd(halves + 1, (weight + before) >> 32);
    }
    __syncthreads();
    return kth;
  }

  Selector<RowType>& selector_;
  const Weigher& weigher_;
  const uint32_t low_;  // The Ordered value at which bin 0 starts.
  int shift_;
  int own_;  // This block's candidates.
  int count_;
  bool complete_;           // Whether every candidate was stored and counted.
  const uint64_t* counts_;  // The inbox that holds every block's bins.
  Key cut_;
  const uint64_t* masses_;  // At cut_.
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_SPREAD_CUH_
