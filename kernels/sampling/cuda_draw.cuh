// The ways in which a GPU presents tokens to Draw: a few candidates in one warp, many in one block,
// thousands spread over a cluster, or the whole row in a cluster.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_

#include "kernels/sampling/cuda_select.cuh"
#include "kernels/sampling/cuda_spread.cuh"

namespace warpline::kernels::sampling {

// Shared memory adds only 32 bits atomically, so block 0 sums a tile's mass as two halves.
inline constexpr int kLowBits = kWeightBits / 2;

// What a tile's word holds: its mass, the sums of two halves, or its mass and a count.
enum class TileWord { kMass, kHalves, kCounted };

// Tokens weighed tile by tile. A token is located by its tile, which is then read again.
// `masses_from(cut)` gives a word for each tile.
template <TileWord kWord, typename RowType, typename MassesFrom>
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

  // With TileWord::kCounted, how many tokens were weighed. Each warp works it out for itself.
  __device__ int Count() const {
    uint32_t count = 0;
#pragma unroll 4
    for (int tile = Lane(); tile < selector_.row.tiles(); tile += 32) {
      count += masses_[tile] >> kCountShift;
    }
    return WarpSum(count);
  }

  __device__ Located Locate(uint64_t mass) const {
    const Hit<uint64_t> token = Find(mass);
    return {MakeKey(selector_.row.At(token.index), token.index), token.amount};
  }

  // The hit's index is a position in the row.
  __device__ Hit<uint64_t> Find(uint64_t mass) const {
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
    return {tile * kTile + token.index, token.offset, token.amount};
  }

 private:
  static_assert(kTile == 4 * kThreads);

  __device__ int tiles_each() const { return (selector_.row.tiles() + kThreads - 1) / kThreads; }

  __device__ uint64_t MassOf(int tile) const {
    const uint64_t word = masses_[tile];
    if (kWord == TileWord::kHalves) return (word >> 32 << kLowBits) + static_cast<uint32_t>(word);
    return kWord == TileWord::kCounted ? word % (uint64_t{1} << kCountShift) : word;
  }

  Selector<RowType>& selector_;
  const Weigher& weigher_;
  MassesFrom masses_from_;
  Key cut_;
  const uint64_t* masses_;
  Ruler<uint64_t, 1> tiles_;  // A thread's amount is that of its tiles_each() tiles.
};

template <TileWord kWord, typename RowType, typename MassesFrom>
__device__ Key DrawByTiles(Selector<RowType>& selector, const Weigher& weigher, Key cut,
                           MassesFrom masses_from) {
  TiledTokens<kWord, RowType, MassesFrom> tokens(selector, weigher, masses_from);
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

// Tries to draw from the first k tokens without finding the k-th, which is near `estimate`. Returns
// a key with the token's position, or 0 if this way cannot tell.
//
// It draws from the *heavy* tokens, those of at least 12 times the weight at `estimate`, once it
// has counted no more than k. The rest of the first k weigh at most `doubt` in all. Adding them
// would move the drawn point, and the start of each token's interval, forward by no more than
// that. So a point further than `doubt` from both ends of its token's interval stays in it.
template <typename RowType>
__device__ Key DrawFromHeavy(Selector<RowType>& selector, InputKind kind, Key floor, int k,
                             const Weigher& weigher, Key estimate) {
  const RowParams& params = selector.scratch.params;
  // Relative to the largest weight, which is at most 2^40.
  const float least = fmaxf(12 * 0x1p-40F * weigher.Weight(ValueOf(estimate)), 0x1p-33F);
  // With more doubt than this, too many tries would fail.
  if (params.top_p < 1 || k * least > 0x1p-10F) return 0;
  const auto masses_from = [&](Key cut) {
    selector.row.template SendTileMasses</*kCounts=*/true>(selector.team, weigher, cut);
    return selector.team.Receive(selector.row.tiles());
  };
  TiledTokens<TileWord::kCounted, RowType, decltype(masses_from)> heavy(selector, weigher,
                                                                        masses_from);
  const uint64_t mass =
      heavy.Weigh(max(floor, Floor(kind, params.temperature, least).Under(weigher.max)));
  const int missing = k - heavy.Count();
  if (missing < 0) return 0;
  const uint64_t doubt = missing * (static_cast<uint64_t>(least * 0x1p40F) + 1);
  const Hit<uint64_t> hit = heavy.Find(MulHigh(selector.scratch.first_word, mass));
  return hit.offset >= doubt && hit.offset + doubt < hit.amount ? MakeKey(0, hit.index) : 0;
}

// As MakeShortlist, for a large k. But it usually draws the token too, and then returns a key with
// its position.
template <typename RowType>
__device__ Key DrawFromSpread(Selector<RowType>& selector, InputKind kind, Key floor, int k,
                              int groups, const Weigher& weigher, Shortlist& list) {
  const Key estimate = selector.Estimate(floor, groups);
  if (const Key key = DrawFromHeavy(selector, kind, floor, k, weigher, estimate); key != 0)
    return key;
  Spread spread(selector, weigher, estimate);
  if (const Key cut = spread.CutAt(k); cut != 0) {
    return DrawByTiles<TileWord::kMass>(selector, weigher, cut,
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
    return DrawByTiles<TileWord::kMass>(selector, weigher, list.cut, [&](Key cut) {
      selector.row.SendTileMasses(selector.team, weigher, cut);
      return selector.team.Receive(selector.row.tiles());
    });
  }
  if (list.candidates > kFew) {
    return DrawByTiles<TileWord::kHalves>(selector, weigher, list.cut, [&](Key cut) {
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
