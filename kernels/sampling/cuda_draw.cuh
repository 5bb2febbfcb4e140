// The three ways in which a GPU presents tokens to Draw: a few candidates in one warp, many
// candidates in one block, or the whole row in a cluster.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_

#include <utility>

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
        if (real && (other & kLastPosition) > (key & kLastPosition)) rank_and_place += 1;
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

  __device__ Key Locate(uint64_t mass) const {
    uint64_t offset = mass - WarpPrefix(sum_);
    const int owner = __ffs(__ballot_sync(kAllLanes, offset < sum_)) - 1;
    Key key = 0;
#pragma unroll
    for (int i = 0; i < kFewEach; ++i) {
      if (offset < weights_[i]) key = keys_[i];
      offset -= weights_[i];
    }
    return __shfl_sync(kAllLanes, key, owner);
  }

 private:
  Key keys_[kFewEach];
  uint64_t weights_[kFewEach];
  uint64_t sum_;
};

// Tokens weighed tile by tile. A token is located by its tile, which is then read again.
// With kWholeRow, every block of the cluster takes part, and each gets the same answers. Otherwise
// block 0 does, and its `candidates` include every key at or above any cut.
template <typename Element, bool kWholeRow>
class TiledTokens {
 public:
  __device__ TiledTokens(Selector<Element>& selector, const Weigher& weigher, int candidates = 0)
      : selector_(selector), weigher_(weigher), candidates_(candidates) {}

  __device__ uint64_t Weigh(Key cut) {
    cut_ = cut;
    const int tiles = selector_.row.tiles();
    const uint64_t* masses = kWholeRow ? WeighRow() : WeighCandidates();
    tiles_.Lay(selector_.scratch.masses, [&](int tile) -> uint64_t {
      if (tile >= tiles) return 0;
      const uint64_t word = masses[tile];
      return kWholeRow ? word : (word >> 32 << kLowBits) + static_cast<uint32_t>(word);
    });
    return tiles_.length();
  }

  __device__ Key Locate(uint64_t mass) const {
    RulerScratch<uint64_t>& scratch = selector_.scratch.masses;
    const Hit<uint64_t> tile = tiles_.Find(scratch, mass);
    const auto key_at = [&](int i) {
      return MakeKey(selector_.row.At(tile.index * kTile + i), tile.index * kTile + i);
    };
    Ruler<uint64_t, kTile / kThreads> tokens;
    tokens.Lay(scratch, [&](int i) {
      const Key key = key_at(i);
      const uint64_t weight = weigher_.Weight(ValueOf(key));
      return key >= cut_ ? weight : 0;
    });
    return key_at(tokens.Find(scratch, tile.offset).index);
  }

 private:
  static constexpr int kLowBits = kWeightBits / 2;

  __device__ const uint64_t* WeighRow() {
    selector_.row.SendTileMasses(selector_.team, weigher_, cut_);
    return selector_.team.Receive(selector_.row.tiles());
  }

  // Shared memory adds only 32 bits atomically, so a tile's word holds the sums of two halves.
  __device__ const uint64_t* WeighCandidates() {
    uint64_t* masses = selector_.team.inbox();
    for (int tile = Thread(); tile < selector_.row.tiles(); tile += kThreads) masses[tile] = 0;
    __syncthreads();
    // Neighbours in the list tend to share a tile, so the lanes take candidates that lie far apart.
    const int run = (candidates_ + 31) / 32 | 1;
    const auto index_of = [&](int i) { return i % 32 * run + i / 32; };
    ForEachIndex(
        32 * run,
        [&](int i) {
          const Key key = selector_.candidates[min(index_of(i), candidates_ - 1)];
          const uint64_t weight = weigher_.Weight(ValueOf(key));
          return std::pair(PositionOf(key) / kTile,
                           index_of(i) < candidates_ && key >= cut_ ? weight : 0);
        },
        [&](int, std::pair<int, uint64_t> token) {
          auto* halves = reinterpret_cast<uint32_t*>(masses + token.first);
          atomicAdd(halves, token.second & ((1 << kLowBits) - 1));
          atomicAdd(halves + 1, token.second >> kLowBits);
        });
    __syncthreads();
    return masses;
  }

  Selector<Element>& selector_;
  const Weigher& weigher_;
  const int candidates_;
  Key cut_;
  Ruler<uint64_t, (MaxTiles(kMaxVocabulary) + kThreads - 1) / kThreads> tiles_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_DRAW_CUH_
