// The three ways in which a GPU presents tokens to Draw: a few candidates in one warp, many
// candidates in one block, or the whole row in a cluster.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_

#include "kernels/sampling/cuda_select.cuh"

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
#pragma unroll
    for (int step = 0; 32 << step < kThreads; ++step) {
      const uint32_t theirs = __shfl_xor_sync(kAllLanes, rank_and_place, 1 << step);
      if (step < shift) rank_and_place += theirs;
    }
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

// Tokens weighed tile by tile. A token is located by its tile, which is then read again.
// With kWholeRow, every block of the cluster takes part, and each gets the same answers. Otherwise
// block 0 does, and its `candidates` include every key at or above any cut.
template <typename RowType, bool kWholeRow>
class TiledTokens {
 public:
  __device__ TiledTokens(Selector<RowType>& selector, const Weigher& weigher, int candidates = 0)
      : selector_(selector), weigher_(weigher), candidates_(candidates) {}

  __device__ uint64_t Weigh(Key cut) {
    cut_ = cut;
    masses_ = kWholeRow ? WeighRow() : WeighCandidates();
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
    tokens.Lay(scratch, Weights(keys, values[0]));
    const Hit<uint64_t> token = tokens.Find(scratch, mass);
    const int position = tile * kTile + token.index;
    return {MakeKey(selector_.row.At(position), position), token.amount};
  }

 private:
  static_assert(kTile == 4 * kThreads);
  static constexpr int kLowBits = kWeightBits / 2;

  __device__ int tiles_each() const { return (selector_.row.tiles() + kThreads - 1) / kThreads; }

  __device__ uint64_t MassOf(int tile) const {
    const uint64_t word = masses_[tile];
    return kWholeRow ? word : (word >> 32 << kLowBits) + static_cast<uint32_t>(word);
  }

  template <size_t kCount>
  __device__ std::array<uint64_t, kCount> Weights(const Key (&keys)[kCount],
                                                  const float (&values)[kCount]) const {
    float scaled[kCount];
    // One branch for all, so that their arithmetic overlaps.
    if (weigher_.logits) {
      for (int i = 0; i < kCount; ++i) scaled[i] = weigher_.Scaled<true>(values[i]);
    } else {
      for (int i = 0; i < kCount; ++i) scaled[i] = weigher_.Scaled<false>(values[i]);
    }
    std::array<uint64_t, kCount> weights;
    for (int i = 0; i < kCount; ++i) weights[i] = weigher_.Truncate(scaled[i], keys[i] >= cut_);
    return weights;
  }

  __device__ const uint64_t* WeighRow() {
    selector_.row.SendTileMasses(selector_.team, weigher_, cut_);
    return selector_.team.Receive(selector_.row.tiles());
  }

  // Shared memory adds only 32 bits atomically, so a tile's word holds the sums of two halves.
  __device__ const uint64_t* WeighCandidates() {
    uint64_t* masses = selector_.team.inbox();
    for (int tile = Thread(); tile < selector_.row.tiles(); tile += kThreads) masses[tile] = 0;
    __syncthreads();
    selector_.ForEachCandidate(candidates_, [&]<size_t kCount>(const Key(&keys)[kCount]) {
      float values[kCount];
      for (int i = 0; i < kCount; ++i) values[i] = ValueOf(keys[i]);
      const auto weights = Weights(keys, values);
      for (int i = 0; i < kCount; ++i) {
        // Adding zero to a word of the lane's own is quicker than a branch.
        const int tile = keys[i] >= cut_ ? PositionOf(keys[i]) / kTile : Lane();
        auto* halves = reinterpret_cast<uint32_t*>(masses + tile);
        atomicAdd(halves, weights[i] & ((1 << kLowBits) - 1));
        atomicAdd(halves + 1, weights[i] >> kLowBits);
      }
    });
    __syncthreads();
    return masses;
  }

  Selector<RowType>& selector_;
  const Weigher& weigher_;
  const int candidates_;
  Key cut_;
  const uint64_t* masses_;
  Ruler<uint64_t, 1> tiles_;  // A thread's amount is that of its tiles_each() tiles.
};

// What is known so far of the tokens that pass a row's filters.
struct Shortlist {
  Key cut;             // None of them is below it.
  int candidates = 0;  // How many keys block 0 gets, which include them all; or 0 if none.
};

// Tries to gather the first k tokens at or above `floor`. `groups` is GroupsFor(k).
template <typename RowType>
__device__ Shortlist MakeShortlist(Selector<RowType>& selector, Key floor, int k, int groups) {
  if (groups == 0) return {floor};
  const Key estimate = selector.Estimate(floor, groups);
  const int count = selector.Gather(estimate);
  // Fewer than k will do only if they are all that there are.
  if (count < k && estimate != floor) return {floor};
  return {estimate, count <= selector.capacity() ? count : 0};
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
  const auto draw = [&](auto& tokens) {
    return Draw(tokens, list.cut, selector.scratch.params, selector.scratch.first_word);
  };
  if (list.candidates == 0) {
    TiledTokens<RowType, true> tokens(selector, weigher);
    return draw(tokens);
  }
  if (list.candidates > kFew) {
    TiledTokens<RowType, false> tokens(selector, weigher, list.candidates);
    return draw(tokens);
  }
  FewTokens tokens(selector.candidates, list.candidates, k, weigher,
                   selector.candidates + 2 * kFew);
  return Warp() == 0 ? draw(tokens) : 0;
}

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_
