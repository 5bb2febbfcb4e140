// The ways in which a GPU presents tokens to Draw: a few candidates in one warp, many in one block,
// thousands spread over a cluster, or the whole row in a cluster.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_

#include "kernels/sampling/cuda_select.cuh"
#include "kernels/sampling/cuda_spread.cuh"

namespace warpline::kernels::sampling {

inline constexpr int kFewEach = kFew / 32;

// Up to kFew candidates in the registers of a warp, in order of position.
class FewTokens {
 public:
  // The block compares every pair of the `count` candidates, which ranks and orders them at once.
  // Those past the first k get no weight. `room` holds 2 kFew words of shared memory.
  __device__ FewTokens(const Key* candidates, int count, int k, const Weigher& weigher,
                       uint64_t* room) {
    // The fewer the candidates, the more threads share each one's comparisons.
    const int shift = __clz(max(count, 32) - 1) - __clz(kThreads - 1);
    const int index = Thread() >> shift;
    const int helper = Thread() - (index << shift);
    const Key key = candidates[min(index, count - 1)];
    const uint64_t weight = weigher.Weight(ValueOf(key));
    uint32_t rank_and_place = 0;
#pragma unroll 1
    for (int first = helper; first < count; first += 8 << shift) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // What lies past the candidates is still shared memory, and is not counted.
        const Key other = candidates[first + (i << shift)];
        const bool real = first + (i << shift) < count;
        if (real && other > key) rank_and_place += 1 << 16;
        if (real && PositionOf(other) < PositionOf(key)) rank_and_place += 1;
      }
    }
    rank_and_place = SumOverNeighbours(rank_and_place, shift);
    if (index < count && helper == 0) {
      room[rank_and_place & 0xffff] = key;
      room[kFew + (rank_and_place & 0xffff)] = rank_and_place >> 16 < k ? weight : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFewEach; ++i) {
      const int place = Thread() * kFewEach + i;
      keys_[i] = place < count ? room[place] : 0;
      weights_[i] = place < count ? room[kFew + place] : 0;
    }
  }

  // These two are for warp 0 alone. A cut never falls.
  __device__ uint64_t Weigh(Key cut) {
    sum_ = 0;
#pragma unroll
    for (int i = 0; i < kFewEach; ++i) sum_ += weights_[i] = keys_[i] >= cut ? weights_[i] : 0;
    return WarpSum(sum_);
  }

  __device__ Located Locate(uint64_t mass) const {
    uint64_t offset = mass - WarpPrefix(sum_);
    const int owner = __ffs(__ballot_sync(kAllLanes, offset < sum_)) - 1;
    Located own = {};
#pragma unroll
    for (int i = 0; i < kFewEach; ++i) {
      if (offset < weights_[i]) own = {keys_[i], weights_[i]};
      offset -= weights_[i];
    }
    return {__shfl_sync(kAllLanes, own.key, owner), __shfl_sync(kAllLanes, own.weight, owner)};
  }

 private:
  Key keys_[kFewEach];
  uint64_t weights_[kFewEach];
  uint64_t sum_;
};

// Shared memory adds only 32 bits atomically, so block 0 sums a tile's mass as two halves.
inline constexpr int kLowBits = kWeightBits / 2;

// Tokens weighed tile by tile. A token is located by its tile, which is then read again.
// `masses_from(cut)` gives a word for each tile: its mass, or with kHalves the sums of two halves.
template <bool kHalves, typename RowType, typename MassesFrom>
class TiledTokens {
 public:
  __device__ TiledTokens(Selector<RowType>& selector, const Weigher& weigher,
                         MassesFrom masses_from)
      : selector_(selector), weigher_(weigher), masses_from_(masses_from) {}

  __device__ uint64_t Weigh(Key cut) {
    cut_ = cut;
    masses_ = masses_from_(cut);
    const int first = Thread() * tiles_each();
    uint64_t mass = 0;
#pragma unroll 1
    for (int tile = first; tile < min(first + tiles_each(), selector_.row.tiles()); ++tile) {
      mass += MassOf(tile);
    }
    tiles_.Lay(selector_.scratch.masses, {mass});
    return tiles_.length();
  }

  __device__ Located Locate(uint64_t mass) const {
    RulerScratch<uint64_t>& scratch = selector_.scratch.masses;
    const Hit<uint64_t> run = tiles_.Find(scratch, mass);
    int tile = run.index * tiles_each();
    mass = run.offset;
    while (tiles_each() > 1 && mass >= MassOf(tile)) mass -= MassOf(tile++);

    const int start[] = {tile * kTile + 4 * Thread()};
    float values[1][4];
    selector_.row.LoadQuads(start, values);
    Key keys[4];
    for (int i = 0; i < 4; ++i) keys[i] = MakeKey(values[0][i], start[0] + i);
    Ruler<uint64_t, 4> tokens;
    tokens.Lay(scratch, WeightsOf(keys, values[0], weigher_, cut_));
    const Hit<uint64_t> token = tokens.Find(scratch, mass);
    const int position = tile * kTile + token.index;
    return {MakeKey(selector_.row.At(position), position), token.amount};
  }

 private:
  static_assert(kTile == 4 * kThreads);

  __device__ int tiles_each() const { return (selector_.row.tiles() + kThreads - 1) / kThreads; }

  __device__ uint64_t MassOf(int tile) const {
    const uint64_t word = masses_[tile];
    return kHalves ? (word >> 32 << kLowBits) + static_cast<uint32_t>(word) : word;
  }

  Selector<RowType>& selector_;
  const Weigher& weigher_;
  MassesFrom masses_from_;
  Key cut_;
  const uint64_t* masses_;
  Ruler<uint64_t, 1> tiles_;  // A thread's amount is that of its tiles_each() tiles.
};

template <bool kHalves, typename RowType, typename MassesFrom>
__device__ Key DrawByTiles(Selector<RowType>& selector, const Weigher& weigher, Key cut,
                           MassesFrom masses_from) {
  TiledTokens<kHalves, RowType, MassesFrom> tokens(selector, weigher, masses_from);
  return Draw(tokens, cut, selector.scratch.params, selector.scratch.first_word);
}

// Each tile's mass at or above `cut`, in halves, from block 0's `count` candidates.
template <typename RowType>
__device__ const uint64_t* WeighCandidates(Selector<RowType>& selector, int count,
                                           const Weigher& weigher, Key cut) {
  uint64_t* masses = selector.team.inbox();
  for (int tile = Thread(); tile < selector.row.tiles(); tile += kThreads) masses[tile] = 0;
  __syncthreads();
  selector.ForEachCandidate(count, [&]<size_t kCount>(const Key(&keys)[kCount]) {
    const auto weights = WeightsOf(keys, weigher, cut);
    for (int i = 0; i < kCount; ++i) {
      // Adding zero to a word of the lane's own is quicker than a branch.
      const int tile = keys[i] >= cut ? PositionOf(keys[i]) / kTile : Lane();
      auto* halves = reinterpret_cast<uint32_t*>(masses + tile);
      atomicAdd(halves, weights[i] & ((1 << kLowBits) - 1));
      atomicAdd(halves + 1, weights[i] >> kLowBits);
    }
  });
  __syncthreads();
  return masses;
}

// What is known so far of the tokens that pass a row's filters.
struct Shortlist {
  Key cut;             // None of them is below it.
  int candidates = 0;  // How many keys block 0 gets, which include them all; or 0 if none.
};

// The shortlist for the first k tokens at or above `floor`, if `count` were gathered at `estimate`.
template <typename RowType>
__device__ Shortlist ShortlistOf(Selector<RowType>& selector, Key floor, int k, Key estimate,
                                 int count) {
  // Fewer than k will do only if they are all that there are.
  if (count < k && estimate != floor) return {floor};
  return {estimate, count <= selector.capacity() ? count : 0};
}

// Tries to gather the first k tokens at or above `floor`. `groups` is GroupsFor(k).
template <typename RowType>
__device__ Shortlist MakeShortlist(Selector<RowType>& selector, Key floor, int k, int groups) {
  if (groups == 0) return {floor};
  const Key estimate = selector.Estimate(floor, groups);
  return ShortlistOf(selector, floor, k, estimate, selector.Gather(estimate));
}

// As MakeShortlist, for a large k. But it usually draws the token too, and then returns its key.
template <typename RowType>
__device__ Key DrawFromSpread(Selector<RowType>& selector, Key floor, int k, int groups,
                              const Weigher& weigher, Shortlist& list) {
  const Key estimate = selector.Estimate(floor, groups);
  Spread spread(selector, weigher, estimate);
  if (const Key cut = spread.CutAt(k); cut != 0) {
    return DrawByTiles<false>(selector, weigher, cut,
                              [&](Key at) { return spread.MassesFrom(at); });
  }
  list = ShortlistOf(selector, floor, k, estimate, spread.count());
  return 0;
}

// Raises the cut so that it keeps exactly the first k tokens, if k is above 0. FewTokens needs no
// such cut, so for a few candidates it is found only if `always`.
template <typename RowType>
__device__ void CutAtTopK(Selector<RowType>& selector, Shortlist& list, int k, bool always) {
  if (list.candidates == 0) {
    if (k > 0) list.cut = selector.CutRow(list.cut, k);
    __syncthreads();
  } else if (always || list.candidates > kFew) {
    list.cut = selector.CutCandidates(list.candidates, list.cut, k);
  }
}

// Draws, after CutAtTopK. The key that thread 0 gets is the token's.
template <typename RowType>
__device__ Key DrawFrom(Selector<RowType>& selector, const Shortlist& list, int k,
                        const Weigher& weigher) {
  if (list.candidates == 0) {
    return DrawByTiles<false>(selector, weigher, list.cut, [&](Key cut) {
      selector.row.SendTileMasses(selector.team, weigher, cut);
      return selector.team.Receive(selector.row.tiles());
    });
  }
  if (list.candidates > kFew) {
    return DrawByTiles<true>(selector, weigher, list.cut, [&](Key cut) {
      return WeighCandidates(selector, list.candidates, weigher, cut);
    });
  }
  FewTokens tokens(selector.candidates, list.candidates, k, weigher,
                   selector.candidates + 2 * kFew);
  if (Warp() != 0) return 0;
  return Draw(tokens, list.cut, selector.scratch.params, selector.scratch.first_word);
}

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_
